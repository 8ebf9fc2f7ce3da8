// What the shim and the Go core say to each other. Handles pass as numbers, since they are no pointers.

#pragma once

#define TUTTI_NO_CUDA_HEADERS
#define NCCL_OS_LINUX
#include "include/tutti.h"

// caller is a thread's state. The shim keeps it, since Go has no storage for a thread.
typedef struct {
  int depth;        // of its groups
  uintptr_t group;  // the core's handle for their calls, or 0 if they have had none
  int64_t timeout;
  int device, reason;
  volatile int inside;  // of the core, where a signal handler may find it
  char debug[16];       // NCCL_DEBUG as the core last saw it, which may be from one of NCCL's files
  char error[1024];  // empty unless the call has left an error
} caller;

typedef struct {
  int kind, datatype, op, rank, tag;  // rank is the root or the peer
  uintptr_t comm, stream;
  const void *src;
  void *dst;
  size_t count;
  const size_t *src_counts, *src_offsets, *dst_counts, *dst_offsets;
} operation;

// notification is a callback of the program's, and the shim's function that calls it. The argument need not be a pointer.
typedef struct {
  void (*deliver)(void (*ended)(void *), uintptr_t argument);
  void (*ended)(void *);
  uintptr_t argument;
} notification;

// A quantised reduction is QUANTIZED, two flags, and the code of the exact one. tuttiScaledSum is too large for that, and has a stand-in.
enum { QUANTIZED = 5 << 28, FOUR_BITS = 1 << 27, FEEDBACK = 1 << 26, EXACT_MASK = (1 << 26) - 1, SCALED_SUM_STAND_IN = ncclNumOps };

enum { SIZE, RANK, DEVICE };     // what coreQuery tells
enum { FINALIZE, DESTROY, ABORT, REVOKE };  // what coreEnd does
