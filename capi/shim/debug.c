// NCCL keeps what it has read from NCCL_DEBUG until one of these is called. tutti reads that variable at each use, and so has nothing to reset.

#include "shim.h"

NCCL_AS(void, ncclResetDebugInit, void) {}

__attribute__((visibility("default"))) void ncclResetDebugInitInternal(void) {}
