#include "harness.h"

static ncclComm_t out;

// REFUSED is for a call whose output is out.
#define REFUSED(...)         \
  do {                       \
    out = (ncclComm_t)&out;  \
    BAD(__VA_ARGS__);        \
    CHECK(out == NULL);      \
  } while (0)

static void refuse_to_make(ncclComm_t comm, ncclUniqueId id, ncclConfig_t *config) {
  BAD(ncclCommInitRankConfig(NULL, 2, id, 0, config));
  REFUSED(ncclCommInitRankConfig(&out, 0, id, 0, config));
  REFUSED(ncclCommInitRankConfig(&out, 2, id, 2, config));
  REFUSED(ncclCommInitRankConfig(&out, 2, (ncclUniqueId){"nonsense"}, 0, config));
  REFUSED(ncclCommInitRankScalable(&out, 2, 0, 1, NULL, config));
  BAD(ncclCommGrow(NULL, 3, &id, 2, NULL, config));
  REFUSED(ncclCommGrow(NULL, 3, NULL, 2, &out, config));
  for (int i = 0; i < 4; i++) REFUSED(ncclCommGrow(NULL, 3, &id, (int[]){-1, 0, 1, 3}[i], &out, config));
  for (int size = 0; size <= 2; size++) REFUSED(ncclCommGrow(NULL, size, &id, 2, &out, config));
  REFUSED(ncclCommSplit(NULL, 0, 0, &out, config));
  REFUSED(ncclCommShrink(NULL, &me, 1, &out, config, 0));
  REFUSED(tuttiCommRepair(NULL, &out, config));
  if (!comm) return;
  BAD(ncclCommGrow(comm, 3, &id, -1, NULL, config));
  for (int size = -1; size <= 2; size++) REFUSED(ncclCommGrow(comm, size, &id, -1, &out, config));
  REFUSED(ncclCommGrow(comm, 3, &id, me, &out, config));
  BAD(ncclCommSplit(comm, 0, 0, NULL, config));
  REFUSED(ncclCommSplit(comm, -2, 0, &out, config));
  BAD(ncclCommShrink(comm, (int[]){!me}, 1, NULL, config, 0));
  REFUSED(ncclCommShrink(comm, NULL, 1, &out, config, 0));
  REFUSED(ncclCommShrink(comm, (int[]){2}, 1, &out, config, NCCL_SHRINK_ABORT));
  REFUSED(ncclCommShrink(comm, &me, 1, &out, config, 0));
  REFUSED(ncclCommShrink(comm, (int[]){!me}, 1, &out, config, 2));
}

SCENARIO(bad_arguments_have_no_effect, 3) {
  ncclComm_t comm = world(2), grown;
  const ncclUniqueId id = shared_id("id", 0, comm);
  ncclConfig_t config = blocking(0);
  refuse_to_make(comm, id, NULL);
  refuse_to_make(comm, id, &config);
  OK(ncclGroupStart());
  refuse_to_make(comm, id, NULL);
  BAD(ncclGroupEnd());
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  OK(ncclCommGrow(comm, 3, &id, comm ? -1 : 2, &grown, NULL));

  int data[3];
  BAD(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, grown, NULL));
  BAD(ncclAllReduce(data, NULL, 1, ncclInt, ncclSum, grown, NULL));
  BAD(ncclAllReduce(data, data + 1, 2, ncclInt, ncclSum, grown, NULL));
  BAD(ncclAllReduce(data, data, -1, ncclInt, ncclSum, grown, NULL));
  BAD(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, grown, NULL));
  BAD(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, grown, NULL));
  BAD(ncclAllReduce(data, data, 1, ncclInt, -1, grown, NULL));
  BAD(ncclBcast(data, 1, ncclInt, 3, grown, NULL));
  BAD(tuttiSend(data, 1, ncclInt, 0, -1, grown, NULL));
  BAD(ncclGetUniqueId(NULL));
  BAD(ncclCommGetUniqueId(grown, NULL));
  BAD(ncclCommInitAll(NULL, 1, NULL));
  BAD(ncclCommInitAll(&out, 0, NULL));
  BAD(ncclCommCount(grown, NULL));
  BAD(ncclCommUserRank(grown, NULL));
  BAD(ncclCommCuDevice(grown, NULL));
  BAD(ncclCommGetAsyncError(grown, NULL));
  BAD(ncclCommRegister(grown, data, 1, NULL));
  BAD(ncclMemAlloc(NULL, 1));
  BAD(ncclRedOpCreatePreMulSum(NULL, data, ncclInt, ncclScalarHostImmediate, grown));
  BAD(tuttiCommAgree(grown, 1, NULL));
  WORKS(grown, 3, me);
  OK(ncclCommDestroy(grown));
}

SCENARIO(handles_that_are_none, 1) {
  ncclComm_t destroyed = world(1), aborted = world(1);
  OK(ncclCommDestroy(destroyed));
  OK(ncclCommAbort(aborted));
  ncclComm_t successor = world(1);
  for (int i = 0, number; i < 4; i++) {
    ncclComm_t none = (ncclComm_t[]){NULL, destroyed, aborted, (ncclComm_t)&i}[i];
    BAD(ncclCommCount(none, &number));
    BAD(ncclAllReduce(&i, &number, 1, ncclInt, ncclSum, none, NULL));
    BAD(ncclCommGetAsyncError(none, &(ncclResult_t){0}));
    BAD(ncclCommGetUniqueId(none, &(ncclUniqueId){{0}}));
    REFUSED(ncclCommGrow(none, 2, NULL, -1, &out, NULL));
    if (!none) continue;  // Ending NULL succeeds.
    BAD(ncclCommRevoke(none, 0));
    BAD(ncclCommFinalize(none));
    BAD(ncclCommAbort(none));
    BAD(ncclCommDestroy(none));
  }
  WORKS(successor, 1, 0);
}
