#include "harness.h"

SCENARIO(windows, 2) {
  enum { SIZE = 100 };
  ncclComm_t comm = world(2), other = world(2);
  ncclWindow_t window, second;
  void *buffer, *found, *registration;
  OK(ncclMemAlloc(&buffer, SIZE));
  CHECK((uintptr_t)buffer % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
  OK(ncclGroupStart());
  OK(ncclCommWindowRegister(comm, buffer, SIZE, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclCommWindowRegister(other, buffer, SIZE, &second, NCCL_WIN_DEFAULT));
  OK(ncclGroupEnd());
  OK(ncclWinGetUserPtr(comm, window, &found));
  CHECK(found == buffer);
  *(int *)buffer = me + 1;
  OK(ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, comm, NULL));
  SAME(buffer, int, 3);

  ncclWindow_t refused = window;
  BAD(ncclCommWindowRegister(comm, NULL, SIZE, &refused, NCCL_WIN_DEFAULT));
  CHECK(refused == NULL);
  BAD(ncclCommWindowRegister(comm, buffer, 0, &refused, NCCL_WIN_DEFAULT));
  BAD(ncclCommWindowRegister(comm, buffer, SIZE, NULL, NCCL_WIN_DEFAULT));
  BAD(ncclWinGetUserPtr(comm, NULL, &found));
  BAD(ncclWinGetUserPtr(comm, window, NULL));
  BAD(ncclWinGetUserPtr(other, window, &found));
  CHECK(found == NULL);
  BAD(ncclCommWindowDeregister(other, window));

  // A window's handle and a buffer's cannot stand in for each other.
  OK(ncclCommRegister(comm, buffer, SIZE, &registration));
  BAD(ncclCommWindowDeregister(comm, registration));
  BAD(ncclCommDeregister(comm, window));

  OK(ncclCommWindowDeregister(comm, window));
  BAD(ncclCommWindowDeregister(comm, window));
  BAD(ncclWinGetUserPtr(comm, window, &found));
  OK(ncclCommDestroy(other));
  BAD(ncclCommWindowDeregister(comm, second));
  SAYS("deregistered");
  OK(ncclMemFree(buffer));
}
