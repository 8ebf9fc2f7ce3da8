// Which calls wait, and which communicators are ever in progress.

#include "../harness.h"

// Finalize shows whether a communicator blocks.
static bool blocks(ncclComm_t comm) {
  OK(settled(comm));
  const ncclResult_t result = ncclCommFinalize(comm);
  CHECK(result == ncclSuccess || result == ncclInProgress);
  OK(ncclCommDestroy(comm));
  return result == ncclSuccess;
}

static ncclComm_t alone(int mode) {
  ncclConfig_t config = blocking(mode);
  ncclUniqueId id;
  ncclComm_t comm;
  OK(ncclGetUniqueId(&id));
  const ncclResult_t result = ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  CHECK(result == ncclSuccess || result == ncclInProgress);
  OK(settled(comm));
  return comm;
}

static ncclComm_t child_of(ncclComm_t parent, ncclConfig_t *config) {
  ncclComm_t child;
  OK(ncclCommSplit(parent, 0, 0, &child, config));
  return child;
}

SCENARIO(the_variable_wins_over_the_config, 1) {
  const char *const spellings[2][3] = {{"0", " Off\r", "false"}, {"1", "1 ", "TRUE"}};
  for (int i = 0; i < 6; i++) {
    const int wanted = i / 3;
    ncclConfig_t contrary = blocking(!wanted);
    setenv("NCCL_COMM_BLOCKING", spellings[wanted][i % 3], 1);
    ncclComm_t parent = alone(!wanted);
    CHECK(blocks(child_of(parent, &contrary)) == wanted);
    CHECK(blocks(parent) == wanted);
  }
  setenv("NCCL_COMM_BLOCKING", "2", 1);
  CHECK(blocks(alone(1)) && !blocks(alone(0)));
}

SCENARIO(an_init_without_a_config_always_waits, 2) {
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  ncclComm_t comm = world(2);
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  OK(state);
  WORKS(comm, 2, me);
  CHECK(!blocks(comm));
}

SCENARIO(only_a_child_without_a_config_inherits, 1) {
  ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  ncclComm_t parent = alone(0);
  CHECK(!blocks(child_of(parent, NULL)));
  CHECK(blocks(child_of(parent, &unset)));
}

// A program may abort its blocking parent straight after such a call, and must not lose the child by that.
SCENARIO(a_blocking_parent_waits_for_a_child_that_does_not_block, 2) {
  ncclConfig_t config = blocking(0);
  ncclComm_t parent = world(2), split = child_of(parent, &config), shrunk;
  ncclResult_t state;
  CHECK(!ncclCommGetAsyncError(split, &state) && state == ncclSuccess);
  OK(ncclCommShrink(parent, NULL, 0, &shrunk, &config, NCCL_SHRINK_DEFAULT));
  CHECK(!ncclCommGetAsyncError(shrunk, &state) && state == ncclSuccess);
  OK(ncclCommAbort(parent));
  WORKS(shrunk, 2, me);
  CHECK(!blocks(split) && !blocks(shrunk));
}

SCENARIO(a_blocking_communicator_is_not_in_progress_while_it_waits, 2) {
  ncclComm_t parent = world(2), split, shrunk;
  tuttiRequest_t request;
  ncclResult_t state;
  if (me == 1) AWAIT("looked");
  OK(ncclGroupStart());
  OK(ncclCommSplit(parent, 0, 0, &split, NULL));
  OK(ncclCommShrink(parent, NULL, 0, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
  OK(tuttiGroupEndAsync(&request));
  if (me == 0) {
    CHECK(!ncclCommGetAsyncError(parent, &state) && state == ncclSuccess);
    OK(tuttiSetTimeout(10));
    GIVES(ncclTimeout, ncclCommFinalize(parent));
    CHECK(!ncclCommGetAsyncError(parent, &state) && state == ncclSuccess);
    ANNOUNCE("looked");
  }
  OK(tuttiRequestWait(request, -1));
}
