// These scenarios state how NCCL behaves, and pass with NVIDIA's library as with tutti. They know only NVIDIA's header, of 2.28 or later.
// Those named no_gpu_ make no communicator, so NVIDIA's library can run them without a GPU.

#pragma once

#include <stdint.h>

#include "../scenario.h"

// The program is linked with either memory/host.c or memory/gpu.c, which define what follows, up to COUNT.
extern const bool on_gpu;
cudaStream_t stream(void);
int *allocate(size_t count);
// copy waits for the stream, and then copies between any two kinds of memory.
void copy(void *to, const void *from, size_t bytes);

// free_gpu_memory returns the free bytes of the whole GPU, or 0 if there is none.
size_t free_gpu_memory(void);
// allocate_unshareable returns memory that CUDA IPC cannot export.
int *allocate_unshareable(size_t count);

// COUNT is the number of elements in a buffer whose size does not matter.
enum { COUNT = 1024 };
int *fill(int *buffer, size_t count, int value);
bool all_are(const int *buffer, size_t count, int value);

// term returns a buffer of COUNT elements that each hold this process's number plus one. The sum over all processes is total().
int *term(void);
int total(void);
ncclResult_t sum(int *buffer, ncclComm_t comm);
// sums reports whether an AllReduce of all processes gives the right result, on a blocking or a non-blocking communicator.
bool sums(ncclComm_t comm);

// separate_hosts reports whether PARITY_SEPARATE_HOSTS is set. Each process then gets its own NCCL_HOSTID,
// without which NVIDIA's library refuses two ranks on one GPU.
bool separate_hosts(void);
// prepare readies this process for its first communicator.
void prepare(void);
// join prepares, and returns a communicator of all processes.
ncclComm_t join(void);

bool is_tutti(void);
// IMPORT finds a function that older libraries lack, for the rest of the block. It skips the scenario if the function is missing.
#define IMPORT(function) __typeof__ (function) *function = find_or_skip(#function)  // NOLINT(bugprone-macro-parentheses): it is a declaration
void *find_or_skip(const char *function);

// A program that was built with an older header can still run with a library that has these.
#ifndef NCCL_SUSPEND_MEM
#define NCCL_SUSPEND_MEM 1
typedef enum { ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal } ncclCommMemStat_t;
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);
#endif

// statistic returns a figure from ncclCommMemStats.
uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which);
