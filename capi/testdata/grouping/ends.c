// Finalize and Destroy in a group come after the group's other calls on that communicator.

#include "../harness.h"

SCENARIO(one_thread_uses_and_destroys_two_ranks_in_a_group, 1) {
  for (int asynchronous = 0; asynchronous < 2; asynchronous++) {
    ncclComm_t parents[2], children[2];
    tuttiRequest_t request;
    int sums[] = {1, 2};
    OK(ncclCommInitAll(parents, 2, (int[]){0, 0}));
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
      OK(ncclAllReduce(sums + rank, sums + rank, 1, ncclInt, ncclSum, parents[rank], NULL));
      OK(ncclCommSplit(parents[rank], rank, 0, children + rank, NULL));
      OK(ncclCommFinalize(parents[rank]));
      OK(ncclCommDestroy(parents[rank]));
    }
    OK(asynchronous ? tuttiGroupEndAsync(&request) ?: tuttiRequestWait(request, -1) : ncclGroupEnd());
    SAME(sums, int, 3, 3);
    for (int rank = 0; rank < 2; rank++) {
      BAD(tuttiBarrier(parents[rank]));
      WORKS(children[rank], 1, 0);
    }
  }
}

SCENARIO(a_call_after_destroy_fails_the_group_which_still_destroys, 1) {
  ncclComm_t comm = world(1), child;
  OK(ncclGroupStart());
  OK(tuttiBarrier(comm));
  OK(ncclCommDestroy(comm));
  GIVES(ncclInvalidUsage, tuttiBarrier(comm));
  GIVES(ncclInvalidUsage, ncclCommSplit(comm, 0, 0, &child, NULL));
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  BAD(tuttiBarrier(comm));
}
