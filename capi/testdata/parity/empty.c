// A collective of count 0 is dropped where it is called, so one rank may call it alone.

#include "parity.h"

SCENARIO(empty_collectives_need_no_peer, 2) {
  IMPORT(ncclAlltoAll);
  IMPORT(ncclGather);
  IMPORT(ncclScatter);
  ncclComm_t comm = join();
  if (me == 0) {
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, stream()));
    OK(ncclAllGather(NULL, NULL, 0, ncclInt, comm, stream()));
    OK(ncclReduceScatter(NULL, NULL, 0, ncclInt, ncclSum, comm, stream()));
    OK(ncclAlltoAll(NULL, NULL, 0, ncclInt, comm, stream()));
    for (int root = 0; root < processes; root++) {
      OK(ncclBroadcast(NULL, NULL, 0, ncclInt, root, comm, stream()));
      OK(ncclReduce(NULL, NULL, 0, ncclInt, ncclSum, root, comm, stream()));
      OK(ncclGather(NULL, NULL, 0, ncclInt, root, comm, stream()));
      OK(ncclScatter(NULL, NULL, 0, ncclInt, root, comm, stream()));
    }
    CHECK(all_are(term(), COUNT, 1));  // This would wait if the stream were waiting for the peer.
  }
  meet("the empty calls have returned");
  CHECK(sums(comm));
  OK(ncclCommDestroy(comm));
}

SCENARIO(empty_collective_leaves_the_rest_of_its_group, 2) {
  ncclComm_t comm = join();
  int *buffer = term();
  OK(ncclGroupStart());
  if (me == 0) OK(ncclAllGather(buffer, buffer, 0, ncclInt, comm, stream()));
  OK(sum(buffer, comm));
  OK(ncclGroupEnd());
  CHECK(all_are(buffer, COUNT, total()));

  // The other arguments are still checked.
  BAD(ncclBroadcast(buffer, buffer, 0, ncclInt, processes, comm, stream()));
  BAD(ncclAllReduce(buffer, buffer, 0, ncclNumTypes, ncclSum, comm, stream()));
  OK(ncclCommDestroy(comm));
}
