// A call that is refused fails its group, whose other calls then have no effect.

#include "../harness.h"

static ncclResult_t bad_call(void) { return ncclSend(NULL, 1, ncclInt, 0, NULL, NULL); }

// Only rank 0 makes these calls, so the sums at the end show that none of them has reached rank 1.
SCENARIO(a_failed_group_makes_no_communicator, 2) {
  ncclComm_t parent = world(2), split, shrunk, grown, repaired, fresh;
  const ncclUniqueId id = shared_id("id", 0, NULL), grow_id = shared_id("grow id", 0, parent);
  if (me == 0) {
    OK(tuttiSetTimeout(10000));
    OK(ncclGroupStart());
    OK(ncclCommSplit(parent, 0, 0, &split, NULL));
    OK(ncclCommShrink(parent, NULL, 0, &shrunk, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommGrow(parent, 3, &grow_id, -1, &grown, NULL));
    OK(tuttiCommRepair(parent, &repaired, NULL));
    BAD(bad_call());
    OK(ncclCommInitRank(&fresh, 2, id, 0));
    BAD(ncclGroupEnd());
    SAYS("ncclSend");
    CHECK(!split && !shrunk && !repaired);
    GIVES(ncclInvalidUsage, tuttiBarrier(fresh));
    SAYS("was not made");
    OK(ncclCommDestroy(fresh));
    OK(ncclCommAbort(grown));
  }
  meet("dropped");
  WORKS(parent, 2, me);
  OK(ncclCommInitRank(&fresh, 2, id, me));
  WORKS(fresh, 2, me);
  OK(ncclCommShrink(parent, NULL, 0, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
  WORKS(shrunk, 2, me);
}

static ncclResult_t refused_call(int which, ncclComm_t comm) {
  static int data;
  ncclComm_t child;
  switch (which) {
    case 0: return ncclAllReduceConfig(&data, &data, 1, ncclInt, ncclSum, comm, NULL, &(ncclCollConfig_t){0});
    case 1: return ncclCommRevoke(comm, 99);
    case 2: return ncclSignal(0, 0, 0, 0, comm, NULL);
    case 3: return ncclCommSplit(comm, -2, 0, &child, NULL);
    case 4: return ncclCommInitRank(&child, 1, (ncclUniqueId){"nonsense"}, 0);
    case 5: return ncclCommFinalize((ncclComm_t)&data);
    default: return tuttiBarrier(NULL);
  }
}

SCENARIO(each_kind_of_refusal_fails_the_group, 1) {
  ncclComm_t comm = world(1);
  for (int i = 0; i < 14; i++) {
    int one = 1, copy = 0;
    tuttiRequest_t request = (tuttiRequest_t)&one;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&one, &copy, 1, ncclInt, ncclSum, comm, NULL));
    const ncclResult_t result = refused_call(i / 2, comm);
    CHECK(result != ncclSuccess);
    GIVES(result, i % 2 ? tuttiGroupEndAsync(&request) : ncclGroupEnd());
    CHECK(i % 2 == 0 || request == NULL);
    WORKS(comm, 1, 0);
    CHECK(copy == 0);
  }
}

SCENARIO(a_refused_query_does_not_fail_the_group, 1) {
  ncclComm_t comm = world(1);
  int one = 1, copy = 0;
  OK(ncclGroupStart());
  OK(ncclAllReduce(&one, &copy, 1, ncclInt, ncclSum, comm, NULL));
  BAD(ncclGetVersion(NULL));
  BAD(ncclCommUserRank(comm, NULL));
  BAD(ncclRedOpDestroy(ncclSum, comm));
  OK(ncclGroupEnd());
  CHECK(copy == 1);
}

SCENARIO(a_refused_asynchronous_end_closes_its_group, 1) {
  ncclComm_t comm = world(1);
  tuttiRequest_t request;
  OK(ncclGroupStart());
  BAD(tuttiGroupEndAsync(NULL));
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  GIVES(ncclInvalidUsage, tuttiGroupEndAsync(&request));
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  SAYS("in 2 groups");
  int one = 1, copy = 0;
  OK(ncclAllReduce(&one, &copy, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(copy == 1);
}

SCENARIO(a_communicator_cannot_be_used_in_the_group_that_makes_it, 1) {
  ncclComm_t comm;
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comm, 1, shared_id("id", 0, NULL), 0));
  BAD(ncclCommCount(comm, &(int){0}));
  SAYS("after ncclGroupEnd");
  OK(ncclGroupEnd());
  WORKS(comm, 1, 0);
}

SCENARIO(a_split_that_fails_in_a_group_leaves_no_handle, 2) {
  ncclComm_t parent = world(2), child;
  meet("made");
  if (me == 1) die();
  OK(ncclGroupStart());
  OK(ncclCommSplit(parent, 0, 0, &child, NULL));
  GIVES(ncclRemoteError, ncclGroupEnd());
  CHECK(child == NULL);
}

SCENARIO(an_abort_in_a_group_fails_the_calls_before_it, 1) {
  ncclComm_t parent = world(1), child;
  OK(ncclGroupStart());
  OK(tuttiBarrier(parent));
  OK(ncclCommSplit(parent, 0, 0, &child, NULL));
  OK(ncclCommAbort(parent));
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  CHECK(child == NULL);
}

SCENARIO(an_empty_collective_is_checked, 2) {
  ncclComm_t comm = world(2);
  BAD(ncclAllReduce(NULL, NULL, 0, ncclFloat, tuttiXor, comm, NULL));
  meet("checked");
  if (me == 1) die();
  // A V form still meets the other ranks, who may have data.
  GIVES(ncclRemoteError, tuttiAllGatherV(NULL, NULL, (size_t[]){0, 0}, NULL, ncclInt, comm, NULL));
  GIVES(ncclRemoteError, ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
}
