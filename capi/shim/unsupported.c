// The functions of NCCL's that tutti refuses. Each clears its outputs first, in case its caller does not check the result.

#include <string.h>

#include "device.h"

static const char no_device_api[] = "it has no device API, as ncclCommQueryProperties reports";
static const char no_signals[] = "use ncclSend and ncclRecv";
static const char no_parameters[] = "it has none of NCCL's parameters";

static void clear(void *output, size_t size) {
  if (output) memset(output, 0, size);
}

#define CLEAR(output) clear((void *)(output), sizeof *(output))
#define UNSUPPORTED(advice) complain(ncclInvalidUsage, "tutti does not support %s: %s", __func__, advice)

// The device API

NCCL(ncclDevCommCreate, ncclComm_t comm, const void *wanted, device_comm *out) {
  CLEAR(out);
  return fail_group(UNSUPPORTED(no_device_api));
}

NCCL(ncclDevCommDestroy, ncclComm_t comm, const device_comm *made) { return UNSUPPORTED(no_device_api); }

NCCL(ncclGetMultimemDevicePointer, ncclWindow_t window, size_t offset, multimem handle, void **address) {
  CLEAR(address);
  return UNSUPPORTED(no_device_api);
}

// WITH_TWO_OUTPUTS defines a function of the device API whose last two parameters are its outputs.
#define WITH_TWO_OUTPUTS(name, first_type, second_type, ...)                                \
  NCCL(name, __VA_ARGS__, __typeof__(first_type) *first, __typeof__(second_type) *second) { \
    CLEAR(first);                                                                           \
    CLEAR(second);                                                                          \
    return UNSUPPORTED(no_device_api);                                                      \
  }

WITH_TWO_OUTPUTS(ncclGetMultimemDeviceLeInfo, uint32_t, size_t, ncclWindow_t window, size_t offset)
WITH_TWO_OUTPUTS(ncclGetPeerDeviceLeInfo, uint32_t, size_t, ncclWindow_t window, size_t offset, int peer)
WITH_TWO_OUTPUTS(ncclGetCftDeviceLeInfo, uint32_t, size_t, ncclWindow_t window, size_t offset, int peer, team ranks)
WITH_TWO_OUTPUTS(ncclLsaBarrierCreateRequirement, resource, requirements, team ranks, int barriers)
WITH_TWO_OUTPUTS(ncclGinBarrierCreateRequirement, resource, requirements, ncclComm_t comm, team ranks, int barriers)
WITH_TWO_OUTPUTS(ncclLLA2ACreateRequirement, resource, requirements, int blocks, int slots)
WITH_TWO_OUTPUTS(ncclGinOutboxCreateRequirement, resource, requirements, int blocks, int log2_size)
WITH_TWO_OUTPUTS(ncclGinInboxA2ACreateRequirement, inbox, requirements, team ranks, int blocks, int log2_size)

// One-sided operations

NCCL(ncclPutSignal, const void *src, size_t count, ncclDataType_t type, int peer, ncclWindow_t window, size_t offset, int signal, int context,
     unsigned int flags, ncclComm_t comm, cudaStream_t stream) {
  return fail_group(UNSUPPORTED(no_signals));
}

NCCL(ncclSignal, int peer, int signal, int context, unsigned int flags, ncclComm_t comm, cudaStream_t stream) {
  return fail_group(UNSUPPORTED(no_signals));
}

NCCL(ncclWaitSignal, int count, ncclWaitSignalDesc_t *signals, ncclComm_t comm, cudaStream_t stream) {
  return fail_group(UNSUPPORTED(no_signals));
}

// Encryption

NCCL(ncclSetEncryption, const ncclEncryptionConfig_t *config) { return UNSUPPORTED("set TUTTI_TLS=on in every process"); }

// Parameters

NCCL(ncclParamBind, ncclParamHandle_t *parameter, const char *key) {
  clear((void *)parameter, sizeof(ncclParamHandle_t));
  return UNSUPPORTED(no_parameters);
}

#define GETTER(name, type)                                           \
  NCCL(name, ncclParamHandle_t parameter, __typeof__(type) *value) { \
    CLEAR(value);                                                    \
    return UNSUPPORTED(no_parameters);                               \
  }

GETTER(ncclParamGetI8, int8_t)
GETTER(ncclParamGetI16, int16_t)
GETTER(ncclParamGetI32, int32_t)
GETTER(ncclParamGetI64, int64_t)
GETTER(ncclParamGetU8, uint8_t)
GETTER(ncclParamGetU16, uint16_t)
GETTER(ncclParamGetU32, uint32_t)
GETTER(ncclParamGetU64, uint64_t)
GETTER(ncclParamGetStr, const char *)

NCCL(ncclParamGet, ncclParamHandle_t parameter, void *value, int room, int *length) {
  if (room > 0) clear(value, room);
  CLEAR(length);
  return UNSUPPORTED(no_parameters);
}

NCCL(ncclParamGetParameter, const char *key, const char **value, int *length) {
  CLEAR(value);
  CLEAR(length);
  return UNSUPPORTED(no_parameters);
}

NCCL(ncclParamGetAllParameterKeys, const char ***keys, int *count) {
  CLEAR(keys);
  CLEAR(count);
  return UNSUPPORTED(no_parameters);
}

NCCL_AS(void, ncclParamDumpAll, void) { UNSUPPORTED(no_parameters); }
