#include "harness.h"

#include <pthread.h>

SCENARIO(version_and_errors, 1) {
  int version;
  OK(ncclGetVersion(&version));
  CHECK(version / 100 == 232);
  CHECK(!*ncclGetLastError(NULL));
  for (int code = 0; code < ncclNumResults; code++) CHECK(strcmp(ncclGetErrorString(code), ncclGetErrorString(code + 1)) != 0);
  CHECK(*ncclGetErrorString(-1));
  BAD(ncclGetVersion(NULL));
  SAYS("ncclGetVersion");
}

SCENARIO(configs_of_any_age, 1) {
  struct { ncclConfig_t config; int later[8]; } newer = {NCCL_CONFIG_INITIALIZER, {1}};
  newer.config.minCTAs = 2, newer.config.netName = "Socket", newer.config.splitShare = 1, newer.config.commName = "a name";
  const size_t sizes[] = {offsetof(ncclConfig_t, splitShare), offsetof(ncclConfig_t, nChannelsPerNetPeer), sizeof newer.config, sizeof newer};
  ncclComm_t comm;
  ncclUniqueId id;
  for (int i = 0; i < 4; i++) {
    newer.config.size = sizes[i], newer.config.version = (int[]){21700, 22700, 23203, 24000}[i];
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRankConfig(&comm, 1, id, 0, memcpy(malloc(sizes[i]), &newer, sizes[i])));
    WORKS(comm, 1, 0);
    OK(ncclCommDestroy(comm));
  }
  ncclConfig_t unmade = {0}, odd = blocking(2);
  BAD(ncclCommInitRankConfig(&comm, 1, id, 0, &unmade));
  BAD(ncclCommInitRankConfig(&comm, 1, id, 0, &odd));
}

SCENARIO(scalable, 4) {
  ncclUniqueId ids[] = {shared_id("first", 0, NULL), shared_id("second", 2, NULL)};
  ncclComm_t comm;
  int device;
  OK(ncclCommInitRankScalable(&comm, 4, me, 2, ids, NULL));
  WORKS(comm, 4, me);
  CHECK(!ncclCommCuDevice(comm, &device) && device == -1);
  OK(ncclCommFinalize(comm));
  GIVES(ncclInvalidUsage, tuttiBarrier(comm));
  OK(ncclCommDestroy(comm));
}

SCENARIO(some_ranks_do_not_block, 3) {
  const ncclUniqueId id = shared_id("id", 0, NULL);
  ncclConfig_t config = blocking(me == 2);
  ncclComm_t comm, child;
  ncclResult_t state;
  if (me == 2) AWAIT("looked");
  GIVES(me == 2 ? ncclSuccess : ncclInProgress, ncclCommInitRankConfig(&comm, 3, id, me, &config));
  if (me == 0) {
    CHECK(!ncclCommGetAsyncError(comm, &state) && state == ncclInProgress);
    ANNOUNCE("looked");
  }
  OK(settled(comm));
  WORKS(comm, 3, me);
  if (me == 2) AWAIT("looked again");
  OK(ncclCommSplit(comm, 0, -me, &child, NULL));
  if (me == 0) {
    CHECK(!ncclCommGetAsyncError(child, &state) && state == ncclInProgress);
    ANNOUNCE("looked again");
  }
  WORKS(comm, 3, me);
  OK(settled(child));
  WORKS(child, 3, 2 - me);
  GIVES(me == 2 ? ncclSuccess : ncclInProgress, ncclCommFinalize(comm));
  OK(settled(comm));
  OK(ncclCommDestroy(comm));
  OK(ncclCommDestroy(child));
}

SCENARIO(an_init_that_nobody_joins_can_be_given_up, 1) {
  ncclConfig_t config = blocking(0);
  ncclComm_t comm;
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comm, 2, shared_id("id", 0, NULL), 0, &config));
  GIVES(ncclInProgress, ncclGroupEnd());
  OK(ncclCommAbort(comm));
}

static void *wait_in_vain(void *comm) {
  CHECK(tuttiBarrier(comm) != ncclSuccess);
  return NULL;
}

SCENARIO(abort_frees_every_rank, 3) {
  ncclComm_t comm = world(3);
  pthread_t thread;
  meet("made");
  if (me == 0) {
    CHECK(!pthread_create(&thread, NULL, wait_in_vain, comm));
    usleep(20000);
    OK(ncclCommAbort(comm));
    CHECK(!pthread_join(thread, NULL));
  } else if (me == 1) {
    GIVES(ncclRemoteError, tuttiBarrier(comm));
    SAYS("rank 0");
    GIVES(ncclRemoteError, settled(comm));
  }
  meet("freed");
  if (me) OK(ncclCommAbort(comm));
}

SCENARIO(revoke_leaves_a_parent, 3) {
  ncclComm_t comm = world(3), halves, smaller;
  meet("made");
  if (me == 1) GIVES(ncclRemoteError, tuttiBarrier(comm));
  BAD(ncclCommRevoke(comm, 99));
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(settled(comm));
  GIVES(ncclInvalidUsage, tuttiBarrier(comm));
  OK(ncclCommSplit(comm, me / 2, 0, &halves, NULL));
  WORKS(halves, me < 2 ? 2 : 1, me % 2);
  if (me > 0) {
    OK(ncclCommShrink(comm, (int[]){0}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    WORKS(smaller, 2, me - 1);
    OK(ncclCommDestroy(smaller));
  }
  OK(ncclCommDestroy(halves));
  OK(ncclCommDestroy(comm));
}

SCENARIO(an_abort_lets_peers_finish, 4) {
  for (int round = 0; round < 20; round++) {
    ncclComm_t comm = world(4);
    WORKS(comm, 4, me);
    OK(ncclCommAbort(comm));
  }
}

static void *abort_when_given(void *handle) {
  while (!__atomic_load_n((ncclComm_t *)handle, __ATOMIC_ACQUIRE)) usleep(1000);
  OK(ncclCommAbort(*(ncclComm_t *)handle));
  return NULL;
}

SCENARIO(every_way_out_of_an_init_that_nobody_joins, 1) {
  ncclConfig_t config = blocking(0);
  ncclComm_t comm = NULL;
  pthread_t watchdog;
  CHECK(!pthread_create(&watchdog, NULL, abort_when_given, &comm));
  CHECK(ncclCommInitRank(&comm, 2, shared_id("first", 0, NULL), 0) != ncclSuccess && !pthread_join(watchdog, NULL));
  GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 2, shared_id("second", 0, NULL), 0, &config));
  OK(ncclCommRevoke(comm, 0) ?: ncclCommDestroy(comm));
  GIVES(ncclInProgress, ncclCommInitRankConfig(&comm, 2, shared_id("third", 0, NULL), 0, &config));
  OK(ncclCommDestroy(comm));
}
