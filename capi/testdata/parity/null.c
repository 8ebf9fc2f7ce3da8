// Ending a NULL communicator succeeds, so that a program can clean up after a failed start.

#include "parity.h"

SCENARIO(no_gpu_ending_null_succeeds, 1) {
  OK(ncclCommAbort(NULL));
  OK(ncclCommDestroy(NULL));
  OK(ncclCommFinalize(NULL));

  OK(ncclGroupStart());
  OK(ncclCommAbort(NULL));
  OK(ncclCommDestroy(NULL));
  OK(ncclCommFinalize(NULL));
  OK(ncclGroupEnd());
}

SCENARIO(no_gpu_revoking_null_succeeds, 1) {
  IMPORT(ncclCommRevoke);
  OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
}

SCENARIO(no_gpu_other_uses_of_null_are_invalid, 1) {
  ncclResult_t state;
  int size;
  BAD(ncclCommGetAsyncError(NULL, &state));
  BAD(ncclCommCount(NULL, &size));
  BAD(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, NULL, NULL));
}
