// Communicators, memory and reductions.

#define _GNU_SOURCE
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

NCCL(ncclGetUniqueId, ncclUniqueId *id) { return CORE(coreNewID, id); }
NCCL(ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId *id) { return CORE(coreGrowID, HANDLE(comm), id); }

NCCL(ncclCommInitRank, ncclComm_t *comm, int size, ncclUniqueId id, int rank) { return CORE(coreInit, OUT(comm), size, rank, 1, &id, NULL); }

NCCL(ncclCommInitRankConfig, ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return CORE(coreInit, OUT(comm), size, rank, 1, &id, config ? config : &(ncclConfig_t)NCCL_CONFIG_INITIALIZER);
}

NCCL(ncclCommInitRankScalable, ncclComm_t *comm, int size, int rank, int id_count, ncclUniqueId *ids, ncclConfig_t *config) {
  return CORE(coreInit, OUT(comm), size, rank, id_count, ids, config ? config : &(ncclConfig_t)NCCL_CONFIG_INITIALIZER);
}

NCCL(ncclCommInitAll, ncclComm_t *comms, int size, const int *devices) { return CORE(coreInitAll, OUT(comms), size, devices); }

ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm, ncclConfig_t *config) { return CORE(coreInitFromEnv, OUT(comm), config); }

NCCL(ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config) {
  return CORE(coreSplit, HANDLE(comm), color, key, OUT(child), config);
}

NCCL(ncclCommShrink, ncclComm_t comm, int *excluded, int count, ncclComm_t *child, ncclConfig_t *config, int flags) {
  return CORE(coreShrink, HANDLE(comm), excluded, count, OUT(child), config, flags);
}

NCCL(ncclCommGrow, ncclComm_t comm, int size, const ncclUniqueId *id, int rank, ncclComm_t *child, ncclConfig_t *config) {
  return CORE(coreGrow, HANDLE(comm), size, id, rank, OUT(child), config);
}

NCCL(ncclCommCount, const ncclComm_t comm, int *size) { return CORE(coreQuery, HANDLE(comm), SIZE, size); }
NCCL(ncclCommUserRank, const ncclComm_t comm, int *rank) { return CORE(coreQuery, HANDLE(comm), RANK, rank); }
NCCL(ncclCommCuDevice, const ncclComm_t comm, int *device) { return CORE(coreQuery, HANDLE(comm), DEVICE, device); }

static _Thread_local bool polls_for_errors;

NCCL(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t *state) {
  polls_for_errors = true;
  return CORE(coreState, HANDLE(comm), state);
}

// In mode 1, which torchrun sets, PyTorch's watchdog thread aborts the communicators and then kills the process.
// If the abort let the streams go on, the main thread could take a step on wrong gradients and save it in between.
static bool is_a_watchdog_that_will_exit(void) {
  const char *mode = getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING") ?: getenv("NCCL_ASYNC_ERROR_HANDLING");
  return mode && strtol(mode, NULL, 10) == 1 && polls_for_errors && syscall(SYS_gettid) != getpid();
}

NCCL(ncclCommFinalize, ncclComm_t comm) { return CORE(coreEnd, HANDLE(comm), FINALIZE); }
NCCL(ncclCommDestroy, ncclComm_t comm) { return CORE(coreEnd, HANDLE(comm), DESTROY); }

NCCL(ncclCommAbort, ncclComm_t comm) {
  if (comm && is_a_watchdog_that_will_exit()) return CORE(coreAbortAndExit, HANDLE(comm));
  return CORE(coreEnd, HANDLE(comm), ABORT);
}

NCCL(ncclCommRevoke, ncclComm_t comm, int flags) {
  if (comm && flags != NCCL_REVOKE_DEFAULT) return refuse(ncclInvalidArgument, "%s: unknown flags %d", __func__, flags);
  return CORE(coreEnd, HANDLE(comm), REVOKE);
}

NCCL(ncclCommSuspend, ncclComm_t comm, int flags) { return CORE(coreSuspend, HANDLE(comm), flags); }
NCCL(ncclCommResume, ncclComm_t comm) { return CORE(coreResume, HANDLE(comm)); }
NCCL(ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) { return CORE(coreMemStats, HANDLE(comm), stat, value); }

ncclResult_t tuttiCommAgree(ncclComm_t comm, int ok, int *all) { return CORE(coreAgree, HANDLE(comm), ok, all); }
ncclResult_t tuttiCommRepair(ncclComm_t comm, ncclComm_t *child, ncclConfig_t *config) { return CORE(coreRepair, HANDLE(comm), OUT(child), config); }
ncclResult_t tuttiCommFailedRanks(ncclComm_t comm, int *ranks, int *count) { return CORE(coreFailedRanks, HANDLE(comm), ranks, count); }
ncclResult_t tuttiCommPreviousRanks(ncclComm_t comm, int *ranks) { return CORE(corePreviousRanks, HANDLE(comm), ranks); }

NCCL(ncclMemAlloc, void **buffer, size_t size) { return CORE(coreAlloc, OUT(buffer), size); }
NCCL(ncclMemFree, void *buffer) { return CORE(coreFree, HANDLE(buffer)); }

NCCL(ncclCommRegister, const ncclComm_t comm, void *buffer, size_t size, void **handle) {
  return CORE(coreRegisterBuffer, HANDLE(comm), HANDLE(buffer), size, OUT(handle));
}

NCCL(ncclCommDeregister, const ncclComm_t comm, void *handle) { return CORE(coreDeregisterBuffer, HANDLE(comm), HANDLE(handle)); }

NCCL(ncclRedOpCreatePreMulSum, ncclRedOp_t *op, void *scalar, ncclDataType_t type, ncclScalarResidence_t residence, ncclComm_t comm) {
  return CORE(coreCreateReduction, HANDLE(comm), op, scalar, type, residence);
}

NCCL(ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm) { return CORE(coreDestroyReduction, HANDLE(comm), op); }

ncclResult_t tuttiRedOpQuantize(ncclRedOp_t *quantized, ncclRedOp_t op, int bits, int errorFeedback) {
  const unsigned code = op;
  const bool is_plain = op == ncclSum || op == ncclAvg, is_made = code > ncclNumOps && code <= EXACT_MASK;
  self.reason = tuttiNoReason;
  if (!quantized) return complain(ncclInvalidArgument, "%s: quantized is NULL", __func__);
  if (bits != 8 && bits != 4) return complain(ncclInvalidArgument, "%s: a quantized reduction has 8 or 4 bits, and not %d", __func__, bits);
  if (!is_plain && !is_made && op != tuttiScaledSum)
    return complain(ncclInvalidArgument, "%s: only an exact sum, average or scaled sum can be quantized", __func__);
  if (errorFeedback && !is_plain) return complain(ncclInvalidArgument, "%s: error feedback takes a sum or an average, and no scaled sum", __func__);
  *quantized = QUANTIZED | (bits == 4 ? FOUR_BITS : 0) | (errorFeedback ? FEEDBACK : 0) | (op == tuttiScaledSum ? SCALED_SUM_STAND_IN : code);
  return ncclSuccess;
}

ncclResult_t tuttiSetDevice(int device) {
  if (device < TUTTI_CURRENT_DEVICE) return refuse(ncclInvalidArgument, "%s: there is no device %d", __func__, device);
  self.device = device;
  return ncclSuccess;
}

ncclResult_t tuttiElasticOpen(tuttiElastic_t *group, const char *name, int min_size, int max_size) {
  return CORE(coreOpenElastic, OUT(group), name, min_size, max_size, 0);
}

ncclResult_t tuttiElasticOpenStreaming(tuttiElastic_t *group, const char *name, int min_size, int max_size) {
  return CORE(coreOpenElastic, OUT(group), name, min_size, max_size, 1);
}

ncclResult_t tuttiElasticSetTimeout(tuttiElastic_t group, int64_t milliseconds) { return CORE(coreSetElasticTimeout, HANDLE(group), milliseconds); }

ncclResult_t tuttiElasticNext(tuttiElastic_t group, tuttiTask_t *task, int64_t milliseconds) { return CORE(coreNextTask, HANDLE(group), task, milliseconds); }

ncclResult_t tuttiElasticFinish(tuttiElastic_t group, const char *failure, const void *state, size_t size) {
  return CORE(coreFinishTask, HANDLE(group), failure, state, size);
}

ncclResult_t tuttiElasticLeave(tuttiElastic_t group, int job_is_over) { return CORE(coreLeaveElastic, HANDLE(group), job_is_over); }

ncclResult_t tuttiElasticSuspend(tuttiElastic_t group) { return CORE(coreSuspendElastic, HANDLE(group)); }

ncclResult_t tuttiElasticClose(tuttiElastic_t group) { return CORE(coreCloseElastic, HANDLE(group)); }
