// Operations and requests.

#include "shim.h"

// OPERATE takes type, comm and stream from the function that it is in.
#define OPERATE(...) fail_group(CORE(coreOperate, &(operation){.datatype = type, .comm = HANDLE(comm), .stream = HANDLE(stream), __VA_ARGS__}))

static ncclResult_t check(const char *function, const ncclCollConfig_t *config) {
  if (!config) return ncclSuccess;
  if (config->size < offsetof(ncclCollConfig_t, ext) || config->magic != NCCL_API_MAGIC)
    return refuse(ncclInvalidArgument, "%s: the config was not made by NCCL_COLLCONFIG_INITIALIZER", function);
  if (config->size >= sizeof *config && config->launchCompletionEvent)
    return refuse(ncclInvalidUsage, "%s: tutti does not support launchCompletionEvent", function);
  return ncclSuccess;
}

// COLLECTIVE defines one, and its twin that takes a config. Its own parameters come between type and comm.
#define LIST(...) __VA_ARGS__
#define COLLECTIVE(name, its_kind, parameters, fields)                                                                                  \
  NCCL(name, const void *src, void *dst, size_t count, ncclDataType_t type, LIST parameters ncclComm_t comm, cudaStream_t stream) {     \
    return OPERATE(.kind = (its_kind), .src = src, .dst = dst, .count = count, LIST fields);                                            \
  }                                                                                                                                     \
  NCCL(name##Config, const void *src, void *dst, size_t count, ncclDataType_t type, LIST parameters ncclComm_t comm, cudaStream_t stream, \
       const ncclCollConfig_t *config) {                                                                                                \
    return check(__func__, config) ?: OPERATE(.kind = (its_kind), .src = src, .dst = dst, .count = count, LIST fields);                 \
  }

COLLECTIVE(ncclAllReduce, tuttiOpAllReduce, (ncclRedOp_t op,), (.op = op))
COLLECTIVE(ncclReduce, tuttiOpReduce, (ncclRedOp_t op, int root,), (.op = op, .rank = root))
COLLECTIVE(ncclReduceScatter, tuttiOpReduceScatter, (ncclRedOp_t op,), (.op = op))
COLLECTIVE(ncclBroadcast, tuttiOpBroadcast, (int root,), (.rank = root))
COLLECTIVE(ncclAllGather, tuttiOpAllGather, (), ())
COLLECTIVE(ncclAlltoAll, tuttiOpAllToAll, (), ())
COLLECTIVE(ncclGather, tuttiOpGather, (int root,), (.rank = root))
COLLECTIVE(ncclScatter, tuttiOpScatter, (int root,), (.rank = root))

NCCL(ncclBcast, void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpBroadcast, .src = buffer, .dst = buffer, .count = count, .rank = root);
}

NCCL(ncclSend, const void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpSend, .src = src, .count = count, .rank = peer);
}

NCCL(ncclRecv, void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpRecv, .dst = dst, .count = count, .rank = peer);
}

ncclResult_t tuttiSend(const void *src, size_t count, ncclDataType_t type, int peer, int tag, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpSend, .src = src, .count = count, .rank = peer, .tag = tag);
}

ncclResult_t tuttiRecv(void *dst, size_t count, ncclDataType_t type, int peer, int tag, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpRecv, .dst = dst, .count = count, .rank = peer, .tag = tag);
}

ncclResult_t tuttiBarrier(ncclComm_t comm) { return fail_group(CORE(coreOperate, &(operation){.kind = tuttiOpBarrier, .comm = HANDLE(comm)})); }

ncclResult_t tuttiAllGatherV(const void *src, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, ncclComm_t comm,
                             cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpAllGatherV, .src = src, .dst = dst, .dst_counts = counts, .dst_offsets = offsets);
}

ncclResult_t tuttiReduceScatterV(const void *src, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpReduceScatterV, .src = src, .dst = dst, .src_counts = counts, .src_offsets = offsets, .op = op);
}

ncclResult_t tuttiGatherV(const void *src, size_t count, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, int root,
                          ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpGatherV, .src = src, .dst = dst, .count = count, .dst_counts = counts, .dst_offsets = offsets, .rank = root);
}

ncclResult_t tuttiScatterV(const void *src, const size_t *counts, const size_t *offsets, void *dst, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpScatterV, .src = src, .dst = dst, .count = count, .src_counts = counts, .src_offsets = offsets, .rank = root);
}

ncclResult_t tuttiAllToAllV(const void *src, const size_t *src_counts, const size_t *src_offsets, void *dst, const size_t *dst_counts,
                            const size_t *dst_offsets, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return OPERATE(.kind = tuttiOpAllToAllV, .src = src, .dst = dst, .src_counts = src_counts, .src_offsets = src_offsets, .dst_counts = dst_counts,
                 .dst_offsets = dst_offsets);
}

ncclResult_t tuttiStart(ncclComm_t comm, const tuttiOp_t *ops, size_t count, int64_t milliseconds, tuttiRequest_t *request) {
  return CORE(coreStart, HANDLE(comm), ops, count, milliseconds, OUT(request));
}

ncclResult_t tuttiEnqueue(ncclComm_t comm, const tuttiOp_t *ops, size_t count, cudaStream_t stream, tuttiRequest_t *request) {
  return CORE(coreEnqueue, HANDLE(comm), ops, count, HANDLE(stream), OUT(request));
}

ncclResult_t tuttiRecvAny(void *dst, size_t count, ncclDataType_t type, int tag, int *source, ncclComm_t comm, tuttiRequest_t *request) {
  return CORE(coreRecvAny, HANDLE(comm), &(operation){.datatype = type, .dst = dst, .count = count, .tag = tag}, source, OUT(request));
}

// The core uses its threads again, and a callback must not inherit the deadline or the device that an earlier one has set.
static void deliver(void (*ended)(void *), uintptr_t argument) {
  self.timeout = 0;
  self.device = TUTTI_CURRENT_DEVICE;
  ended((void *)argument);
}

ncclResult_t tuttiRequestNotify(tuttiRequest_t request, void (*ended)(void *), void *argument) {
  return CORE(coreNotify, HANDLE(request), &(notification){deliver, ended, HANDLE(argument)});
}

ncclResult_t tuttiRequestWait(tuttiRequest_t request, int64_t milliseconds) { return CORE(coreWait, HANDLE(request), milliseconds); }
ncclResult_t tuttiRequestTestAll(const tuttiRequest_t *requests, size_t count, int *ended) { return CORE(coreTestAll, (uintptr_t *)requests, count, ended); }
ncclResult_t tuttiRequestCancel(tuttiRequest_t request) { return CORE(coreCancel, HANDLE(request)); }

ncclResult_t tuttiSetTimeout(int64_t milliseconds) {
  if (milliseconds < 0) return complain(ncclInvalidArgument, "%s: the time is negative", __func__);
  self.timeout = milliseconds;
  return ncclSuccess;
}
