// The shim is the library that programs link. It loads the Go core on first use, so that
// a program may load it and then fork: Go's runtime does not survive that.

#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#pragma GCC visibility push(default)
#include "core.h"
#pragma GCC visibility pop
#include "libtutti-core.h"

extern _Thread_local caller self;

// complain makes a sentence the last error, and returns result.
ncclResult_t complain(ncclResult_t result, const char *format, ...) __attribute__((format(printf, 2, 3)));
// refuse is complain for a call that was to take part in the thread's group, if it has one. It fails that group.
ncclResult_t refuse(ncclResult_t result, const char *format, ...) __attribute__((format(printf, 2, 3)));
// fail_group returns result. If that is an error, it is also what the thread's open group will end with, for the reason in the last error.
ncclResult_t fail_group(ncclResult_t result);
// joins_groups reports whether a function's failure is its group's too, as a query's is not. Operations call fail_group themselves.
bool joins_groups(const char *function);

// find returns a function of the core's, which it keeps in slot, and which must be called and concluded; or NULL, with the reason as the last error.
void *find(_Atomic(void *) *slot, const char *name);
ncclResult_t absence(const char *function);
// conclude makes what the core has left in self the last error.
ncclResult_t conclude(const char *function, ncclResult_t result);

void close_marked_sockets(void);

// CORE calls a function of the core's, with the types that cgo has declared for it.
#define CORE(name, ...) CORE_AS(__func__, name, __VA_ARGS__)
// CORE_AS is CORE for a caller whose errors bear the name of another function.
#define CORE_AS(called, name, ...)                                               \
  ({                                                                             \
    static _Atomic(void *) slot;                                                 \
    __typeof__(name) *entry = find(&slot, #name);                                \
    entry ? conclude(called, entry(&self, __VA_ARGS__)) : absence(called); \
  })

#define HANDLE(pointer) ((uintptr_t)(pointer))
#define OUT(pointer) ((uintptr_t *)(pointer))

// NCCL(name, parameters) begins a function of NCCL's, which also has a twin for profilers to call.
#define NCCL_AS(type, name, ...)                                                              \
  __attribute__((visibility("default"))) type name(__VA_ARGS__);                              \
  extern __typeof__(name) p##name __attribute__((alias(#name), visibility("default"))); \
  type name(__VA_ARGS__)
#define NCCL(name, ...) NCCL_AS(ncclResult_t, name, __VA_ARGS__)
