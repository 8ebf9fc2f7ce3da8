// tuttiRequestNotify.

#include "values.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

// watcher is what a callback is given, and what it finds.
typedef struct {
  tuttiRequest_t request;
  sem_t *gate;  // at which the callback blocks first, unless this is NULL
  pthread_t thread;
  sem_t called;
  atomic_int calls;
  ncclResult_t result;
  char error[1024];
} watcher;

static void on_end(void *argument) {
  watcher *w = argument;
  if (w->gate) sem_wait(w->gate);
  w->thread = pthread_self();
  w->result = tuttiRequestWait(w->request, 0);
  snprintf(w->error, sizeof w->error, "%s", tuttiGetLastError());
  w->calls++;
  sem_post(&w->called);
}

static void watch(watcher *w, ncclComm_t comm, tuttiOp_t op) {
  sem_init(&w->called, 0, 0);
  GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 0, &w->request));
  OK(tuttiRequestNotify(w->request, on_end, w));
}

static void await_call(watcher *w) {
  while (sem_wait(&w->called) != 0) continue;
}

SCENARIO(callbacks_that_block_hold_up_nothing, 2) {
  enum { BLOCKED = 40 };
  ncclComm_t comm = world(2);
  static watcher watchers[BLOCKED + 1];
  int got[BLOCKED + 1];
  sem_t gate;
  sem_init(&gate, 0, 0);
  for (int tag = 0; me == 0 && tag <= BLOCKED; tag++) {
    watchers[tag].gate = tag < BLOCKED ? &gate : NULL;
    watch(&watchers[tag], comm, recv_of(&got[tag], 1, tag));
  }
  meet("posted");
  for (int tag = 0; me == 1 && tag <= BLOCKED; tag++) OK(tuttiSend(&tag, 1, ncclInt, 0, tag, comm, NULL));
  if (me == 0) await_call(&watchers[BLOCKED]);
  WORKS(comm, 2, me);
  OK(ncclCommDestroy(comm));
  if (me == 1) return;
  for (int i = 0; i < BLOCKED; i++) sem_post(&gate);
  for (int tag = 0; tag < BLOCKED; tag++) await_call(&watchers[tag]);
  for (int tag = 0; tag <= BLOCKED; tag++) {
    const watcher *w = &watchers[tag];
    CHECK(w->calls == 1 && w->result == ncclSuccess && got[tag] == tag && !pthread_equal(w->thread, pthread_self()));
  }
}

SCENARIO(a_callback_comes_for_a_request_that_has_ended, 1) {
  ncclComm_t comm = world(1);
  int got;
  watcher w = {0};
  sem_init(&w.called, 0, 0);
  const tuttiOp_t op = recv_of(&got, 0, 0);
  GIVES(ncclInProgress, tuttiStart(comm, &op, 1, 0, &w.request));
  BAD(tuttiRequestNotify(w.request, NULL, NULL));
  BAD(tuttiRequestNotify(NULL, on_end, &w));
  OK(ncclCommAbort(comm));
  OK(tuttiRequestNotify(w.request, on_end, &w));
  await_call(&w);
  CHECK(w.calls == 1 && w.result == ncclInvalidUsage && strstr(w.error, "aborted") != NULL);
  BAD(tuttiRequestNotify(w.request, on_end, &w));
}
