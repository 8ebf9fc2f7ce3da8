// Windows, and the addresses in them.

#include "device.h"

NCCL(ncclCommWindowRegister, ncclComm_t comm, void *buffer, size_t size, ncclWindow_t *window, int flags) {
  return CORE(coreRegisterWindow, HANDLE(comm), HANDLE(buffer), size, OUT(window));
}

NCCL(ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window) { return CORE(coreDeregisterWindow, HANDLE(comm), HANDLE(window)); }

NCCL(ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void **buffer) { return CORE(coreWindowBuffer, HANDLE(comm), HANDLE(window), OUT(buffer)); }

NCCL(ncclGetPeerDevicePointer, ncclWindow_t window, size_t offset, int peer, void **address) {
  return CORE(corePeerAddress, HANDLE(window), offset, peer, OUT(address));
}

NCCL(ncclGetLsaDevicePointer, ncclWindow_t window, size_t offset, int lsa_rank, void **address) {
  return CORE(coreLSAAddress, HANDLE(window), offset, lsa_rank, OUT(address));
}

NCCL(ncclGetLsaMultimemDevicePointer, ncclWindow_t window, size_t offset, void **address) {
  return CORE(coreMulticastAddress, HANDLE(window), OUT(address));
}
