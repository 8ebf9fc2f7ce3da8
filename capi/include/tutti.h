/* What tutti adds to NCCL's interface. It works with NVIDIA's nccl.h too, if that is included first. */

#ifndef TUTTI_H_
#define TUTTI_H_

#ifndef NCCL_H_
#include "nccl.h"
#endif

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* More types, and bitwise reductions of integers, for any operation. */
#define tuttiInt16 ((ncclDataType_t)14)
#define tuttiUint16 ((ncclDataType_t)15)
#define tuttiAnd ((ncclRedOp_t)0x7ffffff0)
#define tuttiOr ((ncclRedOp_t)0x7ffffff1)
#define tuttiXor ((ncclRedOp_t)0x7ffffff2)

/* Makes a reduction for AllReduce, ReduceScatter and ReduceScatterV that rounds what crosses hosts to 8 or 4 bits a value, as
 * docs/quantization.md describes. op is ncclSum, ncclAvg, tuttiScaledSum or a PreMulSum, and the result is valid while op is.
 * It is a plain value, and needs no freeing. With errorFeedback, op is ncclSum or ncclAvg, the operation is out of place,
 * and it OVERWRITES its source with this rank's share of what the rounding lost. */
ncclResult_t tuttiRedOpQuantize(ncclRedOp_t *quantized, ncclRedOp_t op, int bits, int errorFeedback);

/* Gives each later call of this thread a deadline, that long after it is made; 0 for none. A call that passes
 * its deadline returns 8, ncclTimeout. An operation then fails its communicator, and a transfer is cancelled. */
ncclResult_t tuttiSetTimeout(int64_t milliseconds);

/* The GPU of the communicators and elastic groups that this thread makes from now on. */
#define TUTTI_NO_DEVICE (-1)
#define TUTTI_CURRENT_DEVICE (-2) /* as at first */
ncclResult_t tuttiSetDevice(int device);

/* Like ncclGetLastError, but this thread's. */
const char *tuttiGetLastError(void);

/* Joins the job that a launcher, such as "tutti run", has described in the environment. config may be NULL. */
ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm, ncclConfig_t *config);

/* Failures */

/* Sets *all if every member gave ok. All that get an answer get the same one. It works on a failed communicator. */
ncclResult_t tuttiCommAgree(ncclComm_t comm, int ok, int *all);
/* Makes a communicator of the ranks that are still there, in their order. All of those call it. */
ncclResult_t tuttiCommRepair(ncclComm_t comm, ncclComm_t *child, ncclConfig_t *config);
/* The ranks that comm's failure is laid to, or once it has been repaired all that were left out. ranks has room for all of comm's. */
ncclResult_t tuttiCommFailedRanks(ncclComm_t comm, int *ranks, int *count);
/* For each rank, the one that it had in comm's parent, or -1. */
ncclResult_t tuttiCommPreviousRanks(ncclComm_t comm, int *ranks);

/* More operations. In a V form, block i has counts[i] elements and starts at element offsets[i], or if
 * offsets is NULL where the one before it ends. Only the root's lists are read in GatherV and ScatterV. */

ncclResult_t tuttiBarrier(ncclComm_t comm); /* of the hosts, unless its group has device buffers */
ncclResult_t tuttiSend(const void *src, size_t count, ncclDataType_t type, int peer, int tag, ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiRecv(void *dst, size_t count, ncclDataType_t type, int peer, int tag, ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiAllGatherV(const void *src, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiReduceScatterV(const void *src, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiGatherV(const void *src, size_t srcCount, void *dst, const size_t *counts, const size_t *offsets, ncclDataType_t type, int root,
                          ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiScatterV(const void *src, const size_t *counts, const size_t *offsets, void *dst, size_t dstCount, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t tuttiAllToAllV(const void *src, const size_t *srcCounts, const size_t *srcOffsets, void *dst, const size_t *dstCounts,
                            const size_t *dstOffsets, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream);

/* Requests */

typedef struct tuttiRequest *tuttiRequest_t;

/* Ends the outermost group like ncclGroupEnd, but does not wait for it. */
ncclResult_t tuttiGroupEndAsync(tuttiRequest_t *request);
/* Returns ncclInProgress if the request has not ended in that time: 0 polls, and -1 has no limit. Otherwise it returns its result, and frees it. */
ncclResult_t tuttiRequestWait(tuttiRequest_t request, int64_t milliseconds);
/* Sets ended[i] if requests[i] has ended, or has been freed. It does not wait, and frees none. */
ncclResult_t tuttiRequestTestAll(const tuttiRequest_t *requests, size_t count, int *ended);
/* Asks a request to end. It must still be waited for. */
ncclResult_t tuttiRequestCancel(tuttiRequest_t request);
/* Has ended(argument) called exactly once after the request has ended, even if it has already. The call comes on a thread of the
 * library's, perhaps before this returns. It may block, and may call the library. The request must still be waited for. */
ncclResult_t tuttiRequestNotify(tuttiRequest_t request, void (*ended)(void *), void *argument);

/* Operations as values, for bindings to other languages. */

typedef enum {
  tuttiOpBarrier = 1, tuttiOpAllReduce, tuttiOpReduce, tuttiOpBroadcast, tuttiOpAllGather, tuttiOpAllGatherV, tuttiOpReduceScatter, tuttiOpReduceScatterV,
  tuttiOpAllToAll, tuttiOpAllToAllV, tuttiOpGather, tuttiOpGatherV, tuttiOpScatter, tuttiOpScatterV, tuttiOpSend, tuttiOpRecv
} tuttiOpKind_t;

/* A whole buffer, and in a V form its blocks. */
typedef struct { void *data; size_t count; const size_t *counts, *offsets; } tuttiSide_t;

#define tuttiScaledSum ((ncclRedOp_t)0x7ffffff3) /* of each rank's elements times its factor */

typedef struct {
  tuttiOpKind_t kind;
  ncclDataType_t datatype;
  ncclRedOp_t op;
  int rank /* the root or the peer */, tag, onDevice;
  double factor;
  tuttiSide_t dst, src;
} tuttiOp_t;

/* Starts all of some operations, or none, and works on them in this thread for up to some milliseconds. It returns their
 * result if they have ended, and otherwise ncclInProgress and a request. It is outside any group or stream: device buffers must
 * be ready, and it waits while the communicator has operations on streams. ncclCommDestroy waits for these only while they move.
 * Messages may share buffers as in a group. Operations of count 0 meet the other ranks like any other. */
ncclResult_t tuttiStart(ncclComm_t comm, const tuttiOp_t *ops, size_t count, int64_t milliseconds, tuttiRequest_t *request);
/* tuttiStart in a stream's order, for barriers and operations that have onDevice set. It does not wait for peers. If the
 * operations are refused or cannot be queued, it returns why and does not hold the stream. If they fail later, it is held. */
ncclResult_t tuttiEnqueue(ncclComm_t comm, const tuttiOp_t *ops, size_t count, cudaStream_t stream, tuttiRequest_t *request);
/* Starts to receive the next Send with a tag from any rank, into host memory, and returns as tuttiStart does with no time to work.
 * Unless source is NULL, *source is the sender once it has succeeded. Receives match in the order in which they were posted. */
ncclResult_t tuttiRecvAny(void *dst, size_t count, ncclDataType_t type, int tag, int *source, ncclComm_t comm, tuttiRequest_t *request);

/* Elastic groups, by the rules in docs/elastic.md. The program takes each task, does it, and finishes it. */

typedef struct tuttiElastic *tuttiElastic_t;

typedef enum {
  tuttiBetweenSteps = 1, /* finishing it begins the next step */
  tuttiCompute,          /* with comm, which stays the group's */
  tuttiApply,
  tuttiSave,   /* finish it with the state, which must stay until the next task has come, or the group is closed */
  tuttiLoad,   /* from data */
  tuttiChanged, /* data is JSON: steps, members, rank, joined, left, and took in seconds */
  tuttiSendState,   /* follows tuttiSave: send the rest of the state on comm, to each of the ranks in data, an array of int */
  tuttiReceiveState /* follows tuttiLoad: receive that on comm, from the one rank in data */
} tuttiTaskKind_t;

/* data is valid until the task is finished. */
typedef struct { tuttiTaskKind_t kind; uint64_t steps; ncclComm_t comm; const void *data; size_t size; } tuttiTask_t;

/* Begins to become a member. name may be NULL, and either size 0. */
ncclResult_t tuttiElasticOpen(tuttiElastic_t *group, const char *name, int minSize, int maxSize);
/* Is tuttiElasticOpen for a large state. What is saved and loaded is only a description, and two more tasks move the rest. */
ncclResult_t tuttiElasticOpenStreaming(tuttiElastic_t *group, const char *name, int minSize, int maxSize);
/* Has this member evicted once the group has waited that long for it. 0 sets no limit. */
ncclResult_t tuttiElasticSetTimeout(tuttiElastic_t group, int64_t milliseconds);
/* Returns ncclInProgress if no task has come in that time, or -1 for no limit. Any other error says why this member has left.
 * tuttiGetLastReason is then tuttiJobOver if it came after the job had ended, and tuttiSuperseded if its group gave way to another. */
ncclResult_t tuttiElasticNext(tuttiElastic_t group, tuttiTask_t *task, int64_t milliseconds);
/* failure is NULL, or says what went wrong. */
ncclResult_t tuttiElasticFinish(tuttiElastic_t group, const char *failure, const void *state, size_t size);
/* Leaves, in place of finishing tuttiBetweenSteps. Take tasks until there is an error, and then close: the last member gets
 * tuttiSave if a spare waits, unless jobIsOver. */
ncclResult_t tuttiElasticLeave(tuttiElastic_t group, int jobIsOver);
/* Leaves before the job is done, at any time, so that it may be started again. A task that is not finished has failed.
 * Go on as after tuttiElasticLeave. */
ncclResult_t tuttiElasticSuspend(tuttiElastic_t group);
/* Leaves if need be, with no more tasks, and frees the group. */
ncclResult_t tuttiElasticClose(tuttiElastic_t group);

/* Transfers: one-sided copies between the regions of linked agents. docs/transfer.md has the rules. */

typedef struct tuttiAgent *tuttiAgent_t;
typedef struct tuttiRegion *tuttiRegion_t;
typedef struct tuttiGrant *tuttiGrant_t;

#define TUTTI_ADDRESS_BYTES 288
#define TUTTI_NAME_BYTES 256
#define TUTTI_NOTE_BYTES 16384

typedef enum { tuttiPrivate, tuttiReadOnly, tuttiWritable } tuttiAccess_t;
/* Block b of layer l starts at byte l * layerStride + b * blockStride. Strides of 0 put all end to end, layer by layer. */
typedef struct { size_t layers, blocks, blockSize, layerStride, blockStride; } tuttiLayout_t;
/* A layout with more facts. If heads is not 0, a block has that many heads in each of its rows (0 for one), and can be sliced.
 * type is PyTorch's name for the elements' type, or empty for bytes. Transfers between different types are refused. */
typedef struct { tuttiLayout_t layout; size_t heads, rows; char type[24]; } tuttiCacheLayout_t;
/* Names a peer's region, or a grant on it. It is a string, which may travel by any means. */
typedef struct { char text[640]; } tuttiHandle_t;
typedef struct { size_t dst, src, size; } tuttiRange_t;

/* Either ranges of bytes, or if ranges is NULL the blocks srcBlocks[i] to dstBlocks[i], in layers from firstLayer (0 for all). */
typedef struct {
  size_t count;
  const tuttiRange_t *ranges;
  const size_t *dstBlocks, *srcBlocks;
  size_t firstLayer, layers;
  const void *note; /* if not NULL, the peer gets it as an event after the data */
  size_t noteSize;
} tuttiTransfer_t;

/* More of a transfer. Fields that are 0 have no effect. */
typedef struct {
  size_t dstHead, srcHead, heads; /* only these heads of each block move */
  tuttiRequest_t after;           /* it begins when this has succeeded, and fails if that does; it does not free it */
  cudaEvent_t event;              /* it begins when the GPU has passed this, which must last as long as the transfer */
  int device;                     /* the event's */
} tuttiTransferOptions_t;

/* The note of a tuttiExpired is the name of the grant. */
typedef enum { tuttiLinked = 1, tuttiUnlinked, tuttiNotified, tuttiExpired } tuttiEventKind_t;

typedef enum {
  tuttiNoReason, tuttiUnknownRegion, tuttiOutOfBounds, tuttiNotWritable, tuttiRevoked, tuttiStale, tuttiBacklog, tuttiNotLinked, tuttiCancelled,
  tuttiJobOver, tuttiSuperseded, /* of an elastic group */
  tuttiUnconfirmed = 0x100 /* or-ed in: a push may still land */
} tuttiReason_t;

typedef struct {
  tuttiEventKind_t kind;
  int reason; /* of an unlink: tuttiNoReason if both ends agreed, and tuttiStale if the peer died */
  char peer[TUTTI_ADDRESS_BYTES], region[TUTTI_NAME_BYTES];
  size_t noteSize;
  char note[TUTTI_NOTE_BYTES];
} tuttiEvent_t;

typedef struct { uint64_t peers, links, failedLinks, unlinks, failedUnlinks, recoveries, failovers, bytesSent, bytesReceived; } tuttiAgentStats_t;

/* state is ready, recovering or unlinking, and transport is shm, rdma or tcp. rails has the RDMA ports in use, with commas. */
typedef struct {
  char address[TUTTI_ADDRESS_BYTES], state[16], transport[16], rails[256];
  uint64_t recoveries, failovers, bytesSent, bytesReceived;
} tuttiPeer_t;

/* Why this thread's last call failed, as a tuttiReason_t. */
int tuttiGetLastReason(void);

/* address is host:port, or ":0" for any. A NULL secret stands for TUTTI_SECRET. */
ncclResult_t tuttiAgentListen(tuttiAgent_t *agent, const char *address, const char *secret);
ncclResult_t tuttiAgentAddress(tuttiAgent_t agent, char address[TUTTI_ADDRESS_BYTES]);
ncclResult_t tuttiAgentClose(tuttiAgent_t agent);
/* Each returns the first failure. results, unless it is NULL, gets one for each peer. */
ncclResult_t tuttiAgentLink(tuttiAgent_t agent, const char *const *peers, int count, ncclResult_t *results);
ncclResult_t tuttiAgentUnlink(tuttiAgent_t agent, const char *const *peers, int count, int force, ncclResult_t *results);
/* Is tuttiAgentLink in the background. */
ncclResult_t tuttiAgentStartLink(tuttiAgent_t agent, const char *const *peers, int count, tuttiRequest_t *request);
/* Sets *count to the number of links, and describes as many of them as there is room for. */
ncclResult_t tuttiAgentPeers(tuttiAgent_t agent, tuttiPeer_t *peers, size_t room, size_t *count);
ncclResult_t tuttiAgentStats(tuttiAgent_t agent, tuttiAgentStats_t *stats);
/* Returns ncclInProgress if none has come in that time: 0 polls, and -1 has no limit. */
ncclResult_t tuttiAgentNextEvent(tuttiAgent_t agent, tuttiEvent_t *event, int64_t milliseconds);
ncclResult_t tuttiAgentLookup(tuttiAgent_t agent, const char *peer, const char *name, tuttiHandle_t *handle);

/* Zeroed host memory that the ranks and agents of the same host read without staging. Each allocation takes a file descriptor. */
ncclResult_t tuttiShareableAlloc(void **memory, size_t size);
ncclResult_t tuttiShareableFree(void *memory);

/* The memory is on the host or on a GPU. layout may be NULL. */
ncclResult_t tuttiRegionRegister(tuttiRegion_t *region, tuttiAgent_t agent, const char *name, void *memory, size_t size, tuttiAccess_t access,
                                 const tuttiLayout_t *layout);
/* Registers count buffers of size bytes each. If layout->layout.layers is 0, each is one layer, and transfers take only blocks.
 * Otherwise there must be one buffer, which holds all layers. */
ncclResult_t tuttiRegionRegisterCache(tuttiRegion_t *region, tuttiAgent_t agent, const char *name, void *const *buffers, size_t count, size_t size,
                                      tuttiAccess_t access, const tuttiCacheLayout_t *layout);
ncclResult_t tuttiRegionHandle(tuttiRegion_t region, tuttiHandle_t *handle);
ncclResult_t tuttiRegionRevoke(tuttiRegion_t region);
ncclResult_t tuttiRegionDeregister(tuttiRegion_t region);
ncclResult_t tuttiRegionGrant(tuttiGrant_t *grant, tuttiHandle_t *handle, tuttiRegion_t region, tuttiAccess_t access, const size_t *blocks, size_t count);
ncclResult_t tuttiGrantRevoke(tuttiGrant_t grant); /* and frees it */
/* A named grant is known only by its name, and needs no freeing. It expires unless its lease, if that is not 0, is renewed in time.
 * To renew one that has ended fails with the reason tuttiRevoked, and to revoke one that has ended does nothing. */
ncclResult_t tuttiRegionGrantNamed(tuttiRegion_t region, const char *name, tuttiAccess_t access, const size_t *blocks, size_t count, int64_t leaseMilliseconds);
ncclResult_t tuttiRegionRenewNamed(tuttiRegion_t region, const char *name, int64_t leaseMilliseconds);
ncclResult_t tuttiRegionRevokeNamed(tuttiRegion_t region, const char *name);
/* Makes the handle of a named grant from that of its region. */
ncclResult_t tuttiHandleNamed(tuttiHandle_t *grant, const tuttiHandle_t *region, const char *name);
ncclResult_t tuttiHandleLayout(const tuttiHandle_t *handle, tuttiCacheLayout_t *layout);
/* peer and layout may each be NULL. */
ncclResult_t tuttiHandleInfo(const tuttiHandle_t *handle, char peer[TUTTI_ADDRESS_BYTES], size_t *size, tuttiLayout_t *layout);

/* With a NULL request, these wait. */
ncclResult_t tuttiPush(const tuttiHandle_t *dst, tuttiRegion_t src, const tuttiTransfer_t *what, tuttiRequest_t *request);
ncclResult_t tuttiPull(tuttiRegion_t dst, const tuttiHandle_t *src, const tuttiTransfer_t *what, tuttiRequest_t *request);
ncclResult_t tuttiPushWith(const tuttiHandle_t *dst, tuttiRegion_t src, const tuttiTransfer_t *what, const tuttiTransferOptions_t *options, tuttiRequest_t *request);
ncclResult_t tuttiPullWith(tuttiRegion_t dst, const tuttiHandle_t *src, const tuttiTransfer_t *what, const tuttiTransferOptions_t *options, tuttiRequest_t *request);
/* These two move no data. The first gives a linked peer a note, and the second starts the lease of a peer's grant over. */
ncclResult_t tuttiAgentNotify(tuttiAgent_t agent, const char *peer, const void *note, size_t noteSize, tuttiRequest_t *request);
ncclResult_t tuttiAgentRenew(tuttiAgent_t agent, const tuttiHandle_t *grant, tuttiRequest_t *request);

#ifdef __cplusplus
}
#endif

#endif
