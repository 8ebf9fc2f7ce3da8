// Loading the core, forks, and the last error.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

_Thread_local caller self = {.device = TUTTI_CURRENT_DEVICE};

static char core_path[PATH_MAX + 32];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER, telling = PTHREAD_MUTEX_INITIALIZER;
static void *core;
static bool forked;  // after the core was loaded
static char last_error[sizeof self.error + 64];
static _Thread_local char own_error[sizeof last_error];

static void before_fork(void) {
  pthread_mutex_lock(&loading);
  pthread_mutex_lock(&telling);
}

static void after_fork(void) {
  pthread_mutex_unlock(&telling);
  pthread_mutex_unlock(&loading);
}

static void in_child(void) {
  after_fork();
  if (core && !forked) close_marked_sockets();
  forked = core;
}

// The path is settled now, since the program may change its directory.
__attribute__((constructor)) static void start(void) {
  Dl_info own;
  char *name = core_path;
  if (dladdr(core_path, &own) && realpath(own.dli_fname, core_path)) name = strrchr(core_path, '/') + 1;
  snprintf(name, sizeof core_path - (name - core_path), "libtutti-core.so");
  pthread_atfork(before_fork, after_fork, in_child);
}

static void *leave(void *core_exit) {
  ((__typeof__(coreExit) *)core_exit)();
  return NULL;
}

// exit may come from a signal handler, so this needs a thread of its own, and cannot count on its ending.
__attribute__((destructor)) static void finish(void) {
  pthread_t thread;
  if (!core || forked || self.inside || pthread_create(&thread, NULL, leave, dlsym(core, "coreExit"))) return;
  pthread_timedjoin_np(thread, NULL, &(struct timespec){.tv_sec = time(NULL) + 5});
}

// The core's threads inherit this mask, and so leave the program's signals to the program's threads.
static void *load(void) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  void *loaded = dlopen(core_path, RTLD_NOW | RTLD_NODELETE);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return loaded;
}

static void record(const char *format, va_list arguments) {
  pthread_mutex_lock(&telling);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  memcpy(own_error, last_error, sizeof own_error);
  const char *debug = getenv("NCCL_DEBUG") ?: self.debug;
  if (*debug && strcasecmp(debug, "VERSION") != 0 && strcasecmp(debug, "NONE") != 0) fprintf(stderr, "NCCL WARN %s\n", last_error);
  pthread_mutex_unlock(&telling);
}

ncclResult_t complain(ncclResult_t result, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(format, arguments);
  va_end(arguments);
  return result;
}

ncclResult_t refuse(ncclResult_t result, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(format, arguments);
  va_end(arguments);
  return fail_group(result);
}

static ncclResult_t why_absent(void) { return forked || self.inside ? ncclInvalidUsage : ncclSystemError; }

void *find(_Atomic(void *) *slot, const char *name) {
  self.reason = tuttiNoReason;
  if (forked) {
    complain(why_absent(), "this process was forked after its parent had used tutti: fork before the first call, or exec");
    return NULL;
  }
  if (self.inside) {
    complain(why_absent(), "a signal handler cannot call tutti while its thread is in another call");
    return NULL;
  }
  void *function = *slot;
  if (!function) {
    pthread_mutex_lock(&loading);
    if (!core) core = load();
    *slot = function = core ? dlsym(core, name) : NULL;
    pthread_mutex_unlock(&loading);
  }
  if (!function) complain(why_absent(), "cannot load tutti's core, which belongs beside this library: %s", dlerror());
  self.inside = function != NULL;
  return function;
}

static ncclResult_t outcome(const char *function, ncclResult_t result) {
  return result != ncclSuccess && joins_groups(function) ? fail_group(result) : result;
}

ncclResult_t absence(const char *function) { return outcome(function, why_absent()); }

ncclResult_t conclude(const char *function, ncclResult_t result) {
  self.inside = false;
  if (self.error[0]) {
    complain(result, "%s: %s", function, self.error);
    self.error[0] = 0;
  }
  return outcome(function, result);
}

NCCL_AS(const char *, ncclGetLastError, ncclComm_t comm) {
  static _Thread_local char copy[sizeof last_error];
  pthread_mutex_lock(&telling);
  memcpy(copy, last_error, sizeof copy);
  pthread_mutex_unlock(&telling);
  return copy;
}

const char *tuttiGetLastError(void) { return own_error; }

NCCL_AS(const char *, ncclGetErrorString, ncclResult_t result) {
  static const char *const words[ncclNumResults] = {
      "no error", "unhandled cuda error", "unhandled system error", "internal error", "invalid argument", "invalid usage",
      "a remote process failed", "operation in progress", "timeout",
  };
  return (unsigned)result < ncclNumResults ? words[result] : "unknown result code";
}

NCCL(ncclGetVersion, int *version) {
  if (!version) return complain(ncclInvalidArgument, "%s: version is NULL", __func__);
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}
