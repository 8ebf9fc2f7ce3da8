// Registering a window succeeds. The handle may be NULL, as it is where NVIDIA's library has no symmetric memory.

#include "parity.h"

static void sum_in_a_window(int *buffer, int flags, ncclComm_t comm) {
  ncclWindow_t window;
  OK(ncclCommWindowRegister(comm, buffer, COUNT * sizeof *buffer, &window, flags));
  OK(sum(fill(buffer, COUNT, me + 1), comm));
  CHECK(all_are(buffer, COUNT, total()));
  OK(ncclCommWindowDeregister(comm, window));
}

static int *from_the_library(void) {
  void *buffer;
  OK(ncclMemAlloc(&buffer, COUNT * sizeof(int)));
  return buffer;
}

SCENARIO(windows_can_be_registered, 2) {
  ncclComm_t comm = join();
  int *buffer = from_the_library();
  sum_in_a_window(buffer, NCCL_WIN_COLL_SYMMETRIC, comm);
  sum_in_a_window(buffer, NCCL_WIN_DEFAULT, comm);
  sum_in_a_window(allocate(COUNT), NCCL_WIN_DEFAULT, comm);
  OK(ncclCommWindowDeregister(comm, NULL));
  OK(ncclMemFree(buffer));
  OK(ncclCommDestroy(comm));
}

// This is what nccl-tests does with -R 2.
SCENARIO(windows_can_be_registered_in_a_group, 2) {
  ncclComm_t comm = join();
  int *buffers[] = {fill(from_the_library(), COUNT, me + 1), from_the_library()};
  ncclWindow_t windows[2];
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommWindowRegister(comm, buffers[i], COUNT * sizeof(int), &windows[i], NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclGroupEnd());
  OK(ncclAllReduce(buffers[0], buffers[1], COUNT, ncclInt, ncclSum, comm, stream()));
  CHECK(all_are(buffers[1], COUNT, total()));
  for (int i = 0; i < 2; i++) {
    OK(ncclCommWindowDeregister(comm, windows[i]));
    OK(ncclMemFree(buffers[i]));
  }
  OK(ncclCommDestroy(comm));
}

SCENARIO(no_gpu_window_needs_a_communicator, 1) {
  int version, buffer;
  ncclWindow_t window;
  OK(ncclGetVersion(&version));
  if (version < NCCL_VERSION(2, 30, 0)) skip("older libraries call CUDA before they check the handle");
  BAD(ncclCommWindowRegister(NULL, &buffer, sizeof buffer, &window, NCCL_WIN_DEFAULT));
  BAD(ncclCommWindowDeregister(NULL, NULL));
}
