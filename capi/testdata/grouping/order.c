// Children are matched in the order of their calls, and keep their place among their parent's operations.

#include "../harness.h"

enum { CHILDREN = 8 };

// In each sum every rank has a decimal digit of its own, which shows which of its children took part.
static void check_and_destroy(ncclComm_t *children, int count, int size) {
  int sums[CHILDREN];
  OK(ncclGroupStart());
  for (int i = 0; i < count; i++) {
    sums[i] = (i + 1) * (int[]){1, 10, 100}[me];
    OK(ncclAllReduce(sums + i, sums + i, 1, ncclInt, ncclSum, children[i], NULL));
  }
  OK(ncclGroupEnd());
  for (int i = 0; i < count; i++) CHECK(sums[i] == (i + 1) * (size == 3 ? 111 : 11));
  for (int i = 0; i < count; i++) OK(ncclCommDestroy(children[i]));
}

static void split_in_groups(ncclComm_t parent, int rounds) {
  ncclComm_t children[CHILDREN];
  for (int round = 0; round < rounds; round++) {
    alarm(60);  // The limit is for one round, since a busy machine may take minutes for all.
    OK(ncclGroupStart());
    for (int i = 0; i < CHILDREN; i++) OK(ncclCommSplit(parent, 0, me, children + i, NULL));
    OK(ncclGroupEnd());
    check_and_destroy(children, CHILDREN, 3);
  }
}

SCENARIO(grouped_splits_are_exact, 3) { split_in_groups(world(3), 2000); }

SCENARIO(grouped_splits_of_a_revoked_parent_are_exact, 3) {
  ncclComm_t parent = world(3);
  meet("made");
  OK(ncclCommRevoke(parent, NCCL_REVOKE_DEFAULT));
  split_in_groups(parent, 20);
}

static ncclComm_t world_that_does_not_block(void) {
  ncclConfig_t config = blocking(0);
  ncclComm_t comm;
  GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, processes, shared_id("id", 0, NULL), me, &config));
  OK(settled(comm));
  return comm;
}

// Rank 0 makes its calls in a group, rank 1 in the background, and rank 2 one at a time.
SCENARIO(shrinks_with_one_list_match_in_call_order, 3) {
  ncclComm_t parent = world_that_does_not_block(), children[CHILDREN];
  for (int round = 0; round < 30; round++) {
    if (me == 0) OK(ncclGroupStart());
    for (int i = 0; i < CHILDREN; i++) {
      OK(ncclCommShrink(parent, NULL, 0, children + i, NULL, NCCL_SHRINK_DEFAULT));
      if (me == 2) OK(settled(children[i]));
    }
    if (me == 0) GIVES(ncclInProgress, ncclGroupEnd());
    check_and_destroy(children, CHILDREN, 3);
  }
}

// If the second Shrink ran, a peer that had not seen the first one fail could take it for its own first.
SCENARIO(a_failed_shrink_fails_those_that_wait_for_it, 2) {
  ncclComm_t parent = world_that_does_not_block(), children[2];
  if (me == 1) {
    for (int i = 0; i < 2; i++) OK(ncclCommShrink(parent, NULL, 0, children + i, NULL, NCCL_SHRINK_DEFAULT));
    OK(ncclCommAbort(children[0]));
    OK(tuttiSetTimeout(10000));
    CHECK(ncclCommCount(children[1], &(int){0}) != ncclSuccess);
    SAYS("an earlier Shrink");
  }
  meet("failed");
}

SCENARIO(grows_in_one_group_match_in_call_order, 3) {
  ncclComm_t parent = world(2), children[2];
  const ncclUniqueId ids[] = {shared_id("first", 0, parent), shared_id("second", 1, parent)};
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) OK(ncclCommGrow(parent, 3, ids + i, parent ? -1 : 2, children + i, NULL));
  OK(ncclGroupEnd());
  check_and_destroy(children, 2, 3);
}

SCENARIO(two_grows_cannot_share_an_id, 3) {
  ncclComm_t parent = world(2), first, second;
  ncclConfig_t config = blocking(0);
  const ncclUniqueId id = shared_id("id", 0, parent);
  if (parent) {
    OK(ncclCommGrow(parent, 3, NULL, -1, &first, &config));
    GIVES(ncclInvalidUsage, ncclCommGrow(parent, 3, NULL, -1, &second, NULL));
    SAYS("an earlier Grow");
  }
  meet("refused");
  if (!parent) OK(ncclCommGrow(NULL, 3, &id, 2, &first, NULL));
  WORKS(first, 3, me);
}

// Only rank 0 has a group, so any call that overtakes another there meets a different call on rank 1.
SCENARIO(children_keep_their_place_among_operations, 3) {
  ncclComm_t parent = world(2), split, grown;
  const ncclUniqueId id = shared_id("id", 0, parent);
  int sums[] = {1, 10, 100};
  if (me == 0) OK(ncclGroupStart());
  if (parent) {
    OK(ncclAllReduce(sums, sums, 1, ncclInt, ncclSum, parent, NULL));
    OK(ncclCommSplit(parent, 0, 0, &split, NULL));
    OK(ncclAllReduce(sums + 1, sums + 1, 1, ncclInt, ncclSum, parent, NULL));
  }
  OK(ncclCommGrow(parent, 3, &id, parent ? -1 : 2, &grown, NULL));
  if (parent) OK(ncclAllReduce(sums + 2, sums + 2, 1, ncclInt, ncclSum, parent, NULL));
  if (me == 0) OK(ncclGroupEnd());
  if (parent) SAME(sums, int, 2, 20, 200);
  if (parent) WORKS(split, 2, me);
  WORKS(grown, 3, me);
}

// A Shrink waits for the operations before it. If it counted the one after it too, the ranks would wait for each other.
SCENARIO(a_shrink_does_not_wait_for_a_later_operation, 2) {
  setenv("GOMAXPROCS", "8", 1);  // which makes that race five times as likely
  ncclComm_t parent = world(2), child;
  OK(tuttiSetTimeout(20000));
  for (int round = 0; round < 1000; round++) {
    int sum = 1;
    if (me == 0) OK(ncclGroupStart());
    OK(ncclCommShrink(parent, NULL, 0, &child, NULL, NCCL_SHRINK_DEFAULT));
    OK(ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, parent, NULL));
    if (me == 0) OK(ncclGroupEnd());
    CHECK(sum == 2);
    OK(ncclCommDestroy(child));
  }
}

SCENARIO(one_thread_mixes_children_and_operations_of_two_ranks, 1) {
  ncclComm_t parents[2], children[2][2];
  int sums[2][2] = {{1, 10}, {2, 20}}, received[2] = {0};
  OK(ncclCommInitAll(parents, 2, (int[]){0, 0}));
  OK(tuttiSetTimeout(10000));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclRecv(received + rank, 1, ncclInt, !rank, parents[rank], NULL));
    OK(ncclAllReduce(sums[rank], sums[rank], 1, ncclInt, ncclSum, parents[rank], NULL));
    OK(ncclCommSplit(parents[rank], 0, 0, &children[0][rank], NULL));
    OK(ncclCommShrink(parents[rank], NULL, 0, &children[1][rank], NULL, NCCL_SHRINK_DEFAULT));
    OK(ncclAllReduce(sums[rank] + 1, sums[rank] + 1, 1, ncclInt, ncclSum, parents[rank], NULL));
    static const int sent[] = {7, 8};
    OK(ncclSend(sent + rank, 1, ncclInt, !rank, parents[rank], NULL));
  }
  OK(ncclGroupEnd());
  SAME(sums, int, 3, 30, 3, 30);
  SAME(received, int, 8, 7);
  OK(ncclGroupStart());
  for (int i = 0; i < 4; i++) OK(tuttiBarrier(children[i / 2][i % 2]));
  OK(ncclGroupEnd());
}
