#include "harness.h"

#include <pthread.h>

SCENARIO(groups_nest_and_span_communicators, 2) {
  enum { LARGE = 8 << 20 };
  ncclComm_t comms[] = {world(2), world(2)};
  static char out[LARGE], in[LARGE];
  memset(out, 1 + me, LARGE);
  int sums[2] = {1, 10};
  OK(ncclGroupStart());
  OK(ncclSend(out, LARGE, ncclChar, !me, comms[0], NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclAllReduce(sums + (i ^ me), sums + (i ^ me), 1, ncclInt, ncclSum, comms[i ^ me], NULL));
  OK(ncclGroupEnd());
  SAME(sums, int, 1, 10);
  OK(ncclRecv(in, LARGE, ncclChar, !me, comms[0], NULL));
  OK(ncclGroupEnd());
  SAME(sums, int, 2, 20);
  CHECK(in[0] == 2 - me && in[LARGE - 1] == 2 - me);
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}

static void *outside_any_group(void *comm) {
  GIVES(ncclInvalidUsage, ncclGroupEnd());
  WORKS(comm, 1, 0);
  return NULL;
}

SCENARIO(groups_belong_to_a_thread, 1) {
  ncclComm_t comm = world(1);
  pthread_t thread;
  OK(ncclGroupStart());
  CHECK(!pthread_create(&thread, NULL, outside_any_group, comm) && !pthread_join(thread, NULL));
  OK(ncclGroupEnd());
  OK(ncclCommDestroy(comm));
}

static void sum_on_all(ncclComm_t *comms, int count, int size) {
  int sums[4] = {1, 1, 1, 1};
  OK(ncclGroupStart());
  for (int i = 0; i < count; i++) OK(ncclAllReduce(sums + i, sums + i, 1, ncclInt, ncclSum, comms[i], NULL));
  OK(ncclGroupEnd());
  for (int i = 0; i < count; i++) CHECK(sums[i] == size);
}

SCENARIO(one_thread_makes_several_ranks, 2) {
  const ncclUniqueId id = shared_id("id", 0, NULL);
  ncclComm_t comms[2], halves[2];
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommInitRank(comms + i, 4, id, 2 * me + i));
  OK(ncclGroupEnd());
  sum_on_all(comms, 2, 4);
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommSplit(comms[i], i, 0, halves + i, NULL));
  OK(ncclGroupEnd());
  sum_on_all(halves, 2, 2);
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommFinalize(comms[i]));
  OK(ncclGroupEnd());
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]) ?: ncclCommDestroy(halves[i]));
}

SCENARIO(init_all, 1) {
  ncclComm_t comms[3];
  OK(ncclCommInitAll(comms, 3, (int[]){0, 0, 0}));
  sum_on_all(comms, 3, 3);
  for (int i = 0, rank; i < 3; i++) {
    CHECK(!ncclCommUserRank(comms[i], &rank) && rank == i);
    OK(ncclCommDestroy(comms[i]));
  }
  OK(ncclCommInitAll(comms, 1, NULL));
  WORKS(comms[0], 1, 0);
  OK(ncclCommDestroy(comms[0]));
}

SCENARIO(requests, 2) {
  ncclComm_t comm = world(2);
  tuttiRequest_t request;
  int sum = 1;
  GIVES(ncclInvalidUsage, tuttiGroupEndAsync(&request));
  if (me == 1) AWAIT("polled");
  OK(ncclGroupStart());
  OK(ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL));
  OK(tuttiGroupEndAsync(&request));
  if (me == 0) {
    GIVES(ncclInProgress, tuttiRequestWait(request, 0));
    GIVES(ncclInProgress, tuttiRequestWait(request, 10));
    ANNOUNCE("polled");
  }
  OK(tuttiRequestWait(request, -1));
  CHECK(sum == 2);
  BAD(tuttiRequestWait(request, 0));
  meet("summed");
  if (me == 0) {
    OK(ncclGroupStart());
    OK(tuttiBarrier(comm));
    OK(tuttiGroupEndAsync(&request));
    OK(tuttiRequestCancel(request));
    GIVES(ncclInvalidUsage, tuttiRequestWait(request, -1));
  }
  meet("cancelled");
  OK(ncclCommAbort(comm));
}

SCENARIO(deadlines, 2) {
  ncclComm_t comm = world(2), lonely;
  int absent[2], count;
  BAD(tuttiSetTimeout(-1));
  if (me == 0) {
    OK(tuttiSetTimeout(300));
    GIVES(ncclTimeout, tuttiBarrier(comm));
    SAYS("rank 1");
    CHECK(!tuttiCommFailedRanks(comm, absent, &count) && count == 1 && absent[0] == 1);
    GIVES(ncclTimeout, ncclCommInitRank(&lonely, 2, shared_id("lonely", 0, NULL), 0));
    CHECK(lonely == NULL);
  }
  meet("late");
  OK(ncclCommAbort(comm));
}

SCENARIO(a_gather_in_place_made_of_messages, 2) {
  ncclComm_t comm = world(2);
  int all[2] = {10 + me, 10 + me};
  OK(ncclGroupStart());
  OK(ncclSend(all, 1, ncclInt, 0, comm, NULL));
  for (int rank = 0; me == 0 && rank < 2; rank++) OK(ncclRecv(all + rank, 1, ncclInt, rank, comm, NULL));
  OK(ncclGroupEnd());
  CHECK(all[1] == 11 && all[0] == 10 + me);
}

SCENARIO(two_splits_of_two_ranks_in_one_group, 1) {
  ncclComm_t comms[2], children[2][2];
  OK(ncclCommInitAll(comms, 2, (int[]){0, 0}));
  OK(ncclGroupStart());
  for (int i = 0; i < 4; i++) OK(ncclCommSplit(comms[i / 2], i == 3, 0, &children[i % 2][i / 2], NULL));
  OK(ncclGroupEnd());
  sum_on_all(children[0], 2, 2);
  sum_on_all(children[1], 2, 1);
}
