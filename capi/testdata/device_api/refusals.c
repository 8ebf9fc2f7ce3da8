#include "device_api.h"

#define REFUSED(name, ...)                      \
  do {                                          \
    GIVES(ncclInvalidUsage, name(__VA_ARGS__)); \
    SAYS("does not support " #name ": ");       \
  } while (0)

// CLEARS checks a function whose last parameter is its output. It must write that and no more, and take NULL for it.
#define CLEARS(type, name, ...)                         \
  do {                                                  \
    __typeof__(type) out[2];                            \
    SOIL(out);                                          \
    REFUSED(name, __VA_ARGS__, out);                    \
    ZERO(out[0]);                                       \
    CHECK(all_bytes_are(0xff, &out[1], sizeof out[1])); \
    REFUSED(name, __VA_ARGS__, NULL);                   \
  } while (0)

// CLEARS_TWO is CLEARS for the last two parameters.
#define CLEARS_TWO(first_type, second_type, name, ...)      \
  do {                                                      \
    __typeof__(first_type) first[2];                        \
    SOIL(first);                                            \
    CLEARS(second_type, name, __VA_ARGS__, first);          \
    ZERO(first[0]);                                         \
    CHECK(all_bytes_are(0xff, &first[1], sizeof first[1])); \
  } while (0)

// NVIDIA's library exports these, but its headers declare them only for C++. A handle has as many words as its type has there.
typedef struct { uint32_t words[2]; } outbox;
typedef struct { uint32_t words[4]; } inbox;
ncclResult_t ncclGinOutboxCreateRequirement(int, int, outbox *, ncclDevResourceRequirements_t *);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t, int, int, inbox *, ncclDevResourceRequirements_t *);

// NVIDIA's headers hide these.
#undef ncclResetDebugInit
void ncclResetDebugInit(void);
void ncclResetDebugInitInternal(void);

SCENARIO(the_device_api_is_refused, 2) {
  ncclComm_t comm = world(2);
  const ncclTeam_t team = ncclTeamWorld(comm);
  char buffer[64];
  ncclWindow_t window;
  OK(ncclCommWindowRegister(comm, buffer, sizeof buffer, &window, NCCL_WIN_DEFAULT));

  const ncclDevCommRequirements_t wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm_t device_comm;
  SOIL(device_comm);
  REFUSED(ncclDevCommCreate, comm, &wanted, &device_comm);
  CHECK(device_comm.magic == 0 && device_comm.version == 0);
  REFUSED(ncclDevCommDestroy, comm, &device_comm);

  CLEARS(void *, ncclGetMultimemDevicePointer, window, 0, (ncclMultimemHandle_t){buffer});
  CLEARS_TWO(ncclCftLeId_t, size_t, ncclGetMultimemDeviceLeInfo, window, 0);
  CLEARS_TWO(ncclCftLeId_t, size_t, ncclGetPeerDeviceLeInfo, window, 0, 1);
  CLEARS_TWO(ncclCftLeId_t, size_t, ncclGetCftDeviceLeInfo, window, 0, 1, team);
  CLEARS_TWO(ncclLsaBarrierHandle_t, ncclDevResourceRequirements_t, ncclLsaBarrierCreateRequirement, team, 1);
  CLEARS_TWO(ncclGinBarrierHandle_t, ncclDevResourceRequirements_t, ncclGinBarrierCreateRequirement, comm, team, 1);
  CLEARS_TWO(ncclLLA2AHandle_t, ncclDevResourceRequirements_t, ncclLLA2ACreateRequirement, 1, 1);
  CLEARS_TWO(outbox, ncclDevResourceRequirements_t, ncclGinOutboxCreateRequirement, 1, 7);
  CLEARS_TWO(inbox, ncclDevResourceRequirements_t, ncclGinInboxA2ACreateRequirement, team, 1, 7);

  REFUSED(ncclPutSignal, buffer, 1, ncclChar, 1 - me, window, 0, 0, 0, 0, comm, NULL);
  REFUSED(ncclSignal, 1 - me, 0, 0, 0, comm, NULL);
  REFUSED(ncclWaitSignal, 1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 1 - me}, comm, NULL);
  WORKS(comm, 2, me);
}

SCENARIO(a_refused_operation_fails_its_group_and_a_query_does_not, 1) {
  ncclComm_t comm = world(1);
  OK(ncclGroupStart());
  GIVES(ncclInvalidUsage, ncclSignal(0, 0, 0, 0, comm, NULL));
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  OK(ncclGroupStart());
  GIVES(ncclInvalidUsage, ncclParamBind(NULL, "NCCL_DEBUG"));
  BAD(ncclCommQueryProperties(comm, NULL));
  OK(ncclGroupEnd());
}

SCENARIO(parameters_and_encryption_are_refused, 1) {
  ncclParamHandle_t parameter = (ncclParamHandle_t)&me;
  REFUSED(ncclParamBind, &parameter, "NCCL_DEBUG");
  CHECK(parameter == NULL);
  CLEARS(int8_t, ncclParamGetI8, parameter);
  CLEARS(int16_t, ncclParamGetI16, parameter);
  CLEARS(int32_t, ncclParamGetI32, parameter);
  CLEARS(int64_t, ncclParamGetI64, parameter);
  CLEARS(uint8_t, ncclParamGetU8, parameter);
  CLEARS(uint16_t, ncclParamGetU16, parameter);
  CLEARS(uint32_t, ncclParamGetU32, parameter);
  CLEARS(uint64_t, ncclParamGetU64, parameter);
  CLEARS(const char *, ncclParamGetStr, parameter);
  CLEARS_TWO(const char *, int, ncclParamGetParameter, "NCCL_DEBUG");

  char value[8] = "1234567";
  CLEARS(int, ncclParamGet, parameter, value, 4);
  SAME(value, char, 0, 0, 0, 0, '5');
  const char *key = "", **keys = &key;
  CLEARS(int, ncclParamGetAllParameterKeys, &keys);
  CHECK(keys == NULL);

  ncclParamDumpAll();
  SAYS("does not support ncclParamDumpAll");
  const ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  REFUSED(ncclSetEncryption, &encryption);
  // Resetting the debug level is no error, and so leaves the last one.
  ncclResetDebugInit();
  ncclResetDebugInitInternal();
  SAYS("TUTTI_TLS");
}
