#include "harness.h"

SCENARIO(split, 4) {
  ncclComm_t comm = world(4), child = comm;
  OK(ncclCommSplit(comm, me == 1 ? NCCL_SPLIT_NOCOLOR : 5, me == 3 ? -1 : 0, &child, NULL));
  OK(ncclCommDestroy(comm));
  CHECK((child == NULL) == (me == 1));
  if (child) WORKS(child, 3, ((int[]){1, -1, 2, 0})[me]);
}

SCENARIO(shrink_waits_or_aborts, 3) {
  for (int flags = NCCL_SHRINK_DEFAULT; flags <= NCCL_SHRINK_ABORT; flags++) {
    ncclComm_t comm = world(3), child;
    tuttiRequest_t request;
    int sum = 1;
    if (me < 2 || flags == NCCL_SHRINK_DEFAULT) {
      if (me == 2) usleep(50000);
      OK(ncclGroupStart());
      OK(ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL));
      OK(tuttiGroupEndAsync(&request));
      if (me < 2) {
        OK(ncclCommShrink(comm, (int[]){2}, 1, &child, NULL, flags));
        WORKS(child, 2, me);
      }
      CHECK(tuttiRequestWait(request, -1) == ncclSuccess ? flags == NCCL_SHRINK_DEFAULT && sum == 3 : flags == NCCL_SHRINK_ABORT);
    }
    meet(flags ? "aborted" : "waited");
  }
}

SCENARIO(grow, 5) {
  ncclComm_t comm = world(3), grown;
  const ncclUniqueId id = shared_id("id", 2, comm);
  OK(comm ? ncclCommGrow(comm, 5, me ? &id : NULL, -1, &grown, NULL) : ncclCommGrow(NULL, 5, &id, me, &grown, NULL));
  WORKS(grown, 5, me);
  if (comm) WORKS(comm, 3, me);
  int previous[5];
  OK(tuttiCommPreviousRanks(grown, previous));
  if (comm) SAME(previous, int, 0, 1, 2, -1, -1);
  OK(ncclCommDestroy(grown));
}

SCENARIO(grow_without_blocking, 3) {
  ncclConfig_t config = blocking(0);
  ncclComm_t comm = NULL, grown;
  ncclResult_t state;
  if (me < 2) {
    GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 2, shared_id("first", 0, NULL), me, &config));
    OK(settled(comm));
  }
  const ncclUniqueId id = shared_id("id", 0, comm);
  if (comm) {
    OK(ncclCommGrow(comm, 3, &id, -1, &grown, NULL));  // which inherits
    CHECK(!ncclCommGetAsyncError(grown, &state) && state == ncclInProgress);
    WORKS(comm, 2, me);
  }
  meet("looked");
  if (!comm) OK(ncclCommGrow(NULL, 3, &id, 2, &grown, &config));
  OK(settled(grown));
  WORKS(grown, 3, me);
  OK(ncclCommDestroy(grown));
}

SCENARIO(agree_and_repair, 4) {
  ncclComm_t comm = world(4), repaired;
  int all, ranks[4], count;
  CHECK(!tuttiCommAgree(comm, 1, &all) && all);
  CHECK(!tuttiCommAgree(comm, me != 2, &all) && !all);
  CHECK(!tuttiCommFailedRanks(comm, ranks, &count) && count == 0);
  meet("agreed");
  if (me == 0) die();
  GIVES(ncclRemoteError, tuttiBarrier(comm));
  SAYS("rank 0");
  CHECK(!tuttiCommFailedRanks(comm, ranks, &count) && count == 1 && ranks[0] == 0);
  if (me == 2) {
    AWAIT("1 has seen it"), AWAIT("3 has seen it");
    die();
  }
  ANNOUNCE(me == 1 ? "1 has seen it" : "3 has seen it");
  OK(tuttiCommRepair(comm, &repaired, NULL));
  WORKS(repaired, 2, me / 2);
  CHECK(!tuttiCommFailedRanks(comm, ranks, &count) && count == 2);
  SAME(ranks, int, 0, 2);
  OK(tuttiCommPreviousRanks(repaired, ranks));
  SAME(ranks, int, 1, 3);
  OK(ncclCommDestroy(repaired));
}

SCENARIO(a_split_that_is_stuck_holds_up_no_shrink, 3) {
  ncclConfig_t config = blocking(0), blocks = blocking(1);
  ncclComm_t comm, stuck, smaller;
  GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 3, shared_id("id", 0, NULL), me, &config));
  OK(settled(comm));
  meet("made");
  if (me < 2) {
    OK(ncclCommSplit(comm, 0, 0, &stuck, &config));
    BAD(ncclCommGrow(stuck, 5, NULL, -1, &smaller, NULL));
    ANNOUNCE(me ? "1 is stuck" : "0 is stuck"), AWAIT(me ? "0 is stuck" : "1 is stuck");
    OK(ncclCommShrink(comm, (int[]){2}, 1, &smaller, &blocks, NCCL_SHRINK_ABORT));
    WORKS(smaller, 2, me);
    CHECK(settled(stuck) != ncclSuccess);
  }
  meet("shrunk");
}

SCENARIO(a_parent_lasts_until_its_children_are_made, 3) {
  ncclConfig_t config = blocking(0);
  ncclComm_t comm = world(3), smaller = NULL, grown;
  if (me < 2) {
    OK(ncclCommShrink(comm, (int[]){2}, 1, &smaller, &config, NCCL_SHRINK_DEFAULT));
    OK(settled(comm));
    OK(ncclCommAbort(comm));
  }
  const ncclUniqueId id = shared_id("id", 0, smaller);
  OK(ncclCommGrow(smaller, 3, &id, smaller ? -1 : 2, &grown, NULL));
  if (smaller) OK(ncclCommDestroy(smaller));
  WORKS(grown, 3, me);
}
