// The shim is the library that programs link. It loads the Go core on first use, so that
// a program may load it and then fork: Go's runtime does not survive that.

#pragma once

#include <stdatomic.h>

#pragma GCC visibility push(default)
#include "core.h"
#pragma GCC visibility pop
#include "libtutti-core.h"

extern _Thread_local caller self;

// refuse makes a sentence the last error, and returns result.
ncclResult_t refuse(ncclResult_t result, const char *format, ...) __attribute__((format(printf, 2, 3)));

// find returns a function of the core's, which it keeps in slot, and which must be called and concluded; or NULL, with the reason as the last error.
void *find(_Atomic(void *) *slot, const char *name);
ncclResult_t absence(void);
// conclude makes what the core has left in self the last error.
ncclResult_t conclude(const char *function, ncclResult_t result);

void close_branded_sockets(void);

// CORE calls a function of the core's, with the types that cgo has declared for it.
#define CORE(name, ...)                                                   \
  ({                                                                      \
    static _Atomic(void *) slot;                                          \
    __typeof__(name) *function = find(&slot, #name);                      \
    function ? conclude(__func__, function(&self, __VA_ARGS__)) : absence(); \
  })

#define HANDLE(pointer) ((uintptr_t)(pointer))
#define OUT(pointer) ((uintptr_t *)(pointer))

// NCCL(name, parameters) begins a function of NCCL's, which also has a twin for profilers to call.
#define NCCL_AS(type, name, ...)                                                              \
  __attribute__((visibility("default"))) type name(__VA_ARGS__);                              \
  extern __typeof__(name) p##name __attribute__((alias(#name), visibility("default"))); \
  type name(__VA_ARGS__)
#define NCCL(name, ...) NCCL_AS(ncclResult_t, name, __VA_ARGS__)
