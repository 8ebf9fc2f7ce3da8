// The rest of NCCL's functions. They read no argument, so this file does without their prototypes.

enum { INVALID_USAGE = 5 };

int refuse(int result, const char *format, ...);

#define UNSUPPORTED(name)                                                                                    \
  __attribute__((visibility("default"))) int name(void) { return refuse(INVALID_USAGE, "tutti does not support %s", #name); } \
  __attribute__((visibility("default"), alias(#name))) int p##name(void);

UNSUPPORTED(ncclCommWindowDeregister)
UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclParamBind)
UNSUPPORTED(ncclParamDumpAll)
UNSUPPORTED(ncclParamGet)
UNSUPPORTED(ncclParamGetAllParameterKeys)
UNSUPPORTED(ncclParamGetI16)
UNSUPPORTED(ncclParamGetI32)
UNSUPPORTED(ncclParamGetI64)
UNSUPPORTED(ncclParamGetI8)
UNSUPPORTED(ncclParamGetParameter)
UNSUPPORTED(ncclParamGetStr)
UNSUPPORTED(ncclParamGetU16)
UNSUPPORTED(ncclParamGetU32)
UNSUPPORTED(ncclParamGetU64)
UNSUPPORTED(ncclParamGetU8)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclResetDebugInit)
UNSUPPORTED(ncclSetEncryption)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)
