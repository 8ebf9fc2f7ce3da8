/* NCCL's C interface, as tutti provides it. It has the ABI of NCCL 2.32, and needs no CUDA.
 *
 * A buffer may be in device memory, and the call is then ordered on its stream. Or it may be in host
 * memory: the call, or its group, is then complete when it returns, and waits for the stream only if the memory is pinned. */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for NCCL expect these to come with it. */
#if defined(__has_include) && !defined(TUTTI_NO_CUDA_HEADERS)
#if __has_include(<cuda_runtime.h>) && __has_include(<cuda_fp16.h>) && __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Versions and errors */

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument, /* the call had no effect */
  ncclInvalidUsage,    /* calls that differ between ranks, too */
  ncclRemoteError,     /* a peer died, fell silent or gave up */
  ncclInProgress,
  ncclTimeout,
  ncclNumResults
} ncclResult_t;

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
/* The process's latest error, with its rank and cause. It is valid until this thread asks again. comm may be NULL. */
const char *ncclGetLastError(ncclComm_t comm);
/* This does nothing, since NCCL_DEBUG is read at each use. */
#ifdef NCCL_OS_LINUX
void ncclResetDebugInit(void);
#else
#define ncclResetDebugInit()
#endif

/* Configuration. Only blocking has a meaning here; the other fields are accepted. */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

typedef enum { ncclHostCftDefault = INT_MIN, ncclHostCftEnable = 1, ncclHostCftDisable, ncclHostCftFallback } ncclHostCftMode_t;
typedef enum {
  ncclNvlsHostModeDefault = INT_MIN,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport,
  ncclNvlsHostModeDisableSymmetricMultimem,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic, version;
  int blocking; /* 0 makes a communicator in the background; see ncclCommGetAsyncError */
  int cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
  int splitShare, trafficClass;
  const char *commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched, graphUsageMode, numRmaCtx;
  int maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define TUTTI_TAG_(type) sizeof(type), NCCL_API_MAGIC, NCCL_VERSION_CODE
#define TUTTI_UNSET4_ INT_MIN, INT_MIN, INT_MIN, INT_MIN
#define NCCL_CONFIG_INITIALIZER                                                                                   \
  { TUTTI_TAG_(ncclConfig_t), TUTTI_UNSET4_, NULL, INT_MIN, INT_MIN, NULL, TUTTI_UNSET4_, TUTTI_UNSET4_, TUTTI_UNSET4_, \
    INT_MIN, INT_MIN, INT_MIN }

/* Communicators */

#define NCCL_UNIQUE_ID_BYTES 128
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0 /* wait for the parent's operations */
#define NCCL_SHRINK_ABORT 1   /* fail them */
#define NCCL_REVOKE_DEFAULT 0

/* An ID serves once, and holds the job's secret. One that is made under NCCL_COMM_ID holds only that address. */
typedef struct { char internal[NCCL_UNIQUE_ID_BYTES]; } ncclUniqueId;

ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int idCount, ncclUniqueId *ids, ncclConfig_t *config);
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices);

/* A NULL config inherits the parent's. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int excludedCount, ncclComm_t *child, ncclConfig_t *config, int flags);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
/* Members give their communicator, rank -1, and the ID or NULL. Newcomers give NULL, the ID and their rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *child, ncclConfig_t *config);

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank);
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device); /* -1 without a GPU */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);

/* Finalize and Destroy wait for the operations that are queued. Abort and Revoke fail them.
 * A failed operation holds its stream until Abort, Revoke, Destroy or an aborting Shrink. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

/* Memory: on the current GPU, or without one on the host. Buffers need no registering. */

ncclResult_t ncclMemAlloc(void **buffer, size_t size);
ncclResult_t ncclMemFree(void *buffer);
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t size, void **handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle);

/* Windows. Operations need none, so registering one is local, and its flags have no effect. A kernel cannot use the handle. */

#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

typedef struct ncclWindow_vidmem *ncclWindow_t;

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer);

/* A communicator's own GPU memory: Suspend gives it back, Resume takes it again, and MemStats reports it. */

#define NCCL_SUSPEND_MEM 1

typedef enum { ncclStatGpuMemSuspend, ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal } ncclCommMemStat_t;

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* Types and reductions */

typedef enum {
  ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64,
  ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8, ncclInt = ncclInt32, ncclHalf = ncclFloat16, ncclFloat = ncclFloat32, ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX } ncclRedOp_t;
typedef enum { ncclNumOps_dummy = ncclNumOps } ncclRedOp_dummy_t;
typedef enum { ncclScalarDevice /* read when an operation runs */, ncclScalarHostImmediate } ncclScalarResidence_t;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type, ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Operations. Where a buffer has a block for each rank, count is that of one block. */

ncclResult_t ncclAllReduce(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *src, void *dst, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *src, void *dst, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void *src, void *dst, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void *src, void *dst, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void *src, void *dst, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *src, void *dst, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSend(const void *src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void *dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream);

/* Groups nest, and belong to a thread. Their calls, on any communicators, progress together at the outermost end. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 { size_t size; unsigned int magic, version; float estimatedTime; } ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* Ends a group without running its operations, and estimates their time. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info);

/* The same collectives with a config of their own, which is accepted unless it has a launchCompletionEvent. */

typedef struct ncclConfigExt {
  struct ncclConfigExt *next;
  struct { int vendorId, optionId; } key;
  union { int i; const char *s; void *raw; } val;
} ncclConfigExt_t;

typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  ncclConfigExt_t *ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char *algSelection;
  int forceAlgSelection, CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER { TUTTI_TAG_(ncclCollConfig_t), NULL, TUTTI_UNSET4_, NULL, 1, INT_MIN, 0, NULL }

ncclResult_t ncclAllReduceConfig(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclReduceConfig(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclReduceScatterConfig(const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclBroadcastConfig(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclAllGatherConfig(const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclAlltoAllConfig(const void *, void *, size_t, ncclDataType_t, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclGatherConfig(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);
ncclResult_t ncclScatterConfig(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t, const ncclCollConfig_t *);

/* Unsupported. These are here so that programs build. They clear their outputs, and return ncclInvalidUsage. */

typedef struct ncclParamHandle *ncclParamHandle_t;
typedef struct { int opCnt, peer, sigIdx, ctx; } ncclWaitSignalDesc_t;
typedef enum { NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK } ncclEncryptionMode_t;
typedef struct ncclEncryptionConfig_v23200 { size_t size; unsigned int magic, version; int mode; const char *psk; } ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER { TUTTI_TAG_(ncclEncryptionConfig_t), NCCL_ENCRYPTION_MODE_NONE, NULL }

ncclResult_t ncclPutSignal(const void *, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned int, ncclComm_t, cudaStream_t);
ncclResult_t ncclSignal(int, int, int, unsigned int, ncclComm_t, cudaStream_t);
ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t *, ncclComm_t, cudaStream_t);
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *);
ncclResult_t ncclParamBind(ncclParamHandle_t *, const char *);
ncclResult_t ncclParamGet(ncclParamHandle_t, void *, int, int *);
ncclResult_t ncclParamGetI8(ncclParamHandle_t, int8_t *);
ncclResult_t ncclParamGetI16(ncclParamHandle_t, int16_t *);
ncclResult_t ncclParamGetI32(ncclParamHandle_t, int32_t *);
ncclResult_t ncclParamGetI64(ncclParamHandle_t, int64_t *);
ncclResult_t ncclParamGetU8(ncclParamHandle_t, uint8_t *);
ncclResult_t ncclParamGetU16(ncclParamHandle_t, uint16_t *);
ncclResult_t ncclParamGetU32(ncclParamHandle_t, uint32_t *);
ncclResult_t ncclParamGetU64(ncclParamHandle_t, uint64_t *);
ncclResult_t ncclParamGetStr(ncclParamHandle_t, const char **);
ncclResult_t ncclParamGetParameter(const char *, const char **, int *);
ncclResult_t ncclParamGetAllParameterKeys(const char ***, int *);
void ncclParamDumpAll(void);

#ifdef __cplusplus
}
#endif

#endif
