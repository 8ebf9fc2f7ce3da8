// What ncclGroupSimulateEnd estimates, and what it still does.

#include "../harness.h"

enum { LARGE = 1 << 20, KINDS = 9 };

static int src[2 * LARGE], dst[2 * LARGE];

static ncclResult_t operate(int kind, size_t count, ncclComm_t comm) {
  const size_t counts[] = {count, count};
  switch (kind) {
    case 0: return ncclAllReduce(src, dst, count, ncclInt, ncclSum, comm, NULL);
    case 1: return ncclBroadcast(src, dst, count, ncclInt, 0, comm, NULL);
    case 2: return ncclAllGather(src, dst, count, ncclInt, comm, NULL);
    case 3: return ncclReduceScatter(src, dst, count, ncclInt, ncclSum, comm, NULL);
    case 4: return ncclAlltoAll(src, dst, count, ncclInt, comm, NULL);
    case 5: return ncclGather(src, dst, count, ncclInt, 0, comm, NULL);
    case 6: return tuttiReduceScatterV(src, dst, counts, NULL, ncclInt, ncclSum, comm, NULL);
    case 7: return tuttiScatterV(src, counts, NULL, dst, count, ncclInt, 0, comm, NULL);
    default: return ncclSend(src, count, ncclInt, !me, comm, NULL);
  }
}

// second may be NULL.
static float estimate(int kind, size_t count, ncclComm_t first, ncclComm_t second) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(operate(kind, count, first));
  if (second) OK(operate(kind, count, second));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

SCENARIO(estimates_grow_with_size_and_distance, 2) {
  ncclComm_t near = world(2);
  setenv("TUTTI_HOST_ID", me ? "one" : "other", 1);
  ncclComm_t far = world(2);
  src[0] = 1;
  for (int kind = 0; kind < KINDS; kind++) {
    const float small = estimate(kind, 1, near, NULL), large = estimate(kind, LARGE, near, NULL), distant = estimate(kind, LARGE, far, NULL);
    CHECK(0 < small && small < large && large < distant);
    CHECK(estimate(kind, LARGE, near, near) == 2 * large);
    CHECK(estimate(kind, LARGE, near, far) == distant);
  }
  CHECK(estimate(0, 0, near, NULL) == NCCL_UNDEF_FLOAT);
  CHECK(dst[0] == 0);
  WORKS(near, 2, me);
}

SCENARIO(a_simulated_group_still_makes_its_communicators, 2) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ncclComm_t parent = world(2), child;
  OK(ncclGroupStart());
  if (me == 0) OK(operate(0, 1, parent));
  OK(ncclCommSplit(parent, 0, 0, &child, NULL));
  OK(ncclGroupSimulateEnd(&info));
  WORKS(child, 2, me);
}

SCENARIO(an_inner_simulation_or_one_without_info_runs_the_group, 1) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ncclComm_t comm = world(1);
  src[0] = 1;
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(operate(0, 1, comm));
  OK(ncclGroupSimulateEnd(&info));
  CHECK(dst[0] == 0 && info.estimatedTime == NCCL_UNDEF_FLOAT);
  OK(ncclGroupSimulateEnd(NULL));
  CHECK(dst[0] == 1);
}
