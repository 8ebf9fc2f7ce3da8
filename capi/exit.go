package main

/*
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

void coreExitBegins(void);

static pid_t owner;

static void *tell_core(void *unused) {
  coreExitBegins();
  return unused;
}

// exit may come from a signal handler, or in a forked child, and neither can call Go.
static void on_exit_begun(void) {
  pthread_t thread;
  if (getpid() == owner && pthread_create(&thread, NULL, tell_core, NULL) == 0) pthread_detach(thread);
}

static int watch_for_exit(void) {
  owner = getpid();
  return atexit(on_exit_begun);
}
*/
import "C"

import "sync"

// An exit handler that frees GPU memory would wait for a held stream for ever. Handlers run from the
// last to the first, so the one that limits the hold is added only when a stream is first held.
var watchForExit = sync.OnceFunc(func() { C.watch_for_exit() })
