// Splits: the parent's state during one, and their order in a group.

#include "parity.h"

#include <pthread.h>
#include <stdatomic.h>

static atomic_bool split_has_returned;

// watch polls as PyTorch's watchdog does. The peer stays out of the Split for the first 200 polls, which take 0.1 s or more.
static void *watch(void *parent) {
  for (int polls = 0; !split_has_returned; polls++) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(parent, &state));
    OK(state);
    if (me == 0 && polls == 200) ANNOUNCE("polled");
    usleep(500);
  }
  return NULL;
}

SCENARIO(blocking_parent_is_never_in_progress, 2) {
  ncclComm_t parent = join(), child;
  pthread_t watchdog;
  CHECK(pthread_create(&watchdog, NULL, watch, parent) == 0);
  if (me == 1) AWAIT("polled");
  OK(ncclCommSplit(parent, 0, me, &child, NULL));
  split_has_returned = true;
  pthread_join(watchdog, NULL);
  CHECK(sums(child));
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(parent));
}

// The faults that the scenarios below look for are races. On a GPU each child costs too much to make many.
static int rounds(void) { return on_gpu ? 1 : 20; }

SCENARIO(grouped_splits_pair_in_call_order, 3) {
  enum { CHILDREN = 8 };
  ncclComm_t parent = join(), children[CHILDREN];
  int *buffer = allocate(COUNT);
  for (int round = 0; round < rounds(); round++) {
    OK(ncclGroupStart());
    for (int i = 0; i < CHILDREN; i++) OK(ncclCommSplit(parent, 0, me, &children[i], NULL));
    OK(ncclGroupEnd());
    for (int i = 0; i < CHILDREN; i++) {
      // Each rank has its own decimal digit of the sum, which shows which of its children took part.
      OK(sum(fill(buffer, COUNT, i * (int[]){1, 10, 100}[me]), children[i]));
      CHECK(all_are(buffer, COUNT, i * 111));
    }
    for (int i = 0; i < CHILDREN; i++) OK(ncclCommDestroy(children[i]));
  }
  OK(ncclCommDestroy(parent));
}

SCENARIO(split_follows_an_operation_in_its_group, 3) {
  ncclComm_t parent = join(), child;
  // NVIDIA's library launches a group's kernels last, so there all ranks must group their calls alike.
  const bool grouped = me != 0 || !is_tutti();
  for (int round = 0; round < rounds(); round++) {
    int *buffer = term();
    if (grouped) OK(ncclGroupStart());
    OK(sum(buffer, parent));
    OK(ncclCommSplit(parent, 0, me, &child, NULL));
    if (grouped) OK(ncclGroupEnd());
    CHECK(all_are(buffer, COUNT, total()));
    CHECK(sums(child));
    OK(ncclCommDestroy(child));
  }
  OK(ncclCommDestroy(parent));
}

// PyTorch's shrink_group polls the parent after the call, and then finalizes it.
SCENARIO(the_parent_of_an_aborting_shrink_reports_success, 3) {
  ncclComm_t parent = join(), child;
  if (me < 2) {
    OK(ncclCommShrink(parent, (int[]){2}, 1, &child, NULL, NCCL_SHRINK_ABORT));
    OK(settled(parent));
    int *buffer = term();
    OK(sum(buffer, child));
    CHECK(all_are(buffer, COUNT, 3));
    OK(ncclCommFinalize(parent));
    OK(ncclCommDestroy(child));
  }
  meet("shrunk");
  OK(ncclCommAbort(parent));
}
