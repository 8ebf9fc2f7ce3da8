// Groups: their depth, and the failure of a call within one. The core has their calls.

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

// As in NCCL, the last call that was refused gives the group its result.
static _Thread_local ncclResult_t failure;
static _Thread_local char cause[sizeof self.error];

ncclResult_t fail_group(ncclResult_t result) {
  if (self.depth == 0 || result == ncclSuccess || result == ncclInProgress) return result;
  failure = result;
  snprintf(cause, sizeof cause, "%s", tuttiGetLastError());
  return result;
}

bool joins_groups(const char *function) {
  static const char *const names[] = {
      "ncclCommInitRank", "ncclCommInitRankConfig", "ncclCommInitRankScalable", "ncclCommInitAll", "tuttiCommInitFromEnv",
      "ncclCommSplit",    "ncclCommShrink",         "ncclCommGrow",             "tuttiCommRepair", "ncclCommWindowRegister",
      "ncclCommFinalize", "ncclCommDestroy",        "ncclCommAbort",            "ncclCommRevoke",  "ncclDevCommCreate",
      "ncclCommSuspend",  "ncclCommResume",
  };
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    if (strcmp(function, names[i]) == 0) return true;
  }
  return false;
}

// leave closes the innermost group. If that is the outermost and has failed, it drops the group's calls and returns why.
static ncclResult_t leave(const char *function) {
  if (self.depth == 0) return refuse(ncclInvalidUsage, "%s: this thread is in no group", function);
  self.depth--;
  if (self.depth > 0 || failure == ncclSuccess) return ncclSuccess;
  const ncclResult_t result = failure;
  failure = ncclSuccess;
  if (self.group) (void)CORE(coreDropGroup, 0);
  return refuse(result, "%s: the group did not run, because of %s", function, cause);
}

NCCL(ncclGroupStart, void) {
  self.depth++;
  return ncclSuccess;
}

static ncclResult_t end(const char *function) {
  const ncclResult_t result = leave(function);
  if (result != ncclSuccess || self.depth > 0 || !self.group) return result;
  return CORE_AS(function, coreEndGroup, NULL);
}

NCCL(ncclGroupEnd, void) { return end(__func__); }

// As in NCCL, only the outermost end reads info, and without one it runs the group.
NCCL(ncclGroupSimulateEnd, ncclSimInfo_t *info) {
  static const ncclSimInfo_t initial = NCCL_SIM_INFO_INITIALIZER;
  if (!info || self.depth != 1 || failure != ncclSuccess) return end(__func__);
  if (info->size < offsetof(ncclSimInfo_t, version) || info->magic != initial.magic) {
    refuse(ncclInvalidArgument, "a simInfo that was not made by NCCL_SIM_INFO_INITIALIZER");
    return end(__func__);
  }
  self.depth = 0;
  if (!self.group) return ncclSuccess;
  const bool has_time = info->size >= offsetof(ncclSimInfo_t, estimatedTime) + sizeof info->estimatedTime;
  return CORE(coreSimulateGroup, has_time ? &info->estimatedTime : NULL);
}

// Even if it is refused, it closes a group: the thread's later calls would otherwise succeed and never run.
ncclResult_t tuttiGroupEndAsync(tuttiRequest_t *request) {
  ncclResult_t refusal = ncclSuccess;
  if (!request) {
    refusal = refuse(ncclInvalidArgument, "%s: request is NULL", __func__);
  } else {
    *request = NULL;
    if (self.depth > 1) refusal = refuse(ncclInvalidUsage, "%s: this thread is in %d groups, and not in one", __func__, self.depth);
  }
  if (refusal != ncclSuccess && self.depth == 0) return refusal;
  return leave(__func__) ?: refusal ?: CORE(coreEndGroup, OUT(request));
}
