// NCCL_COMM_ID, NCCL_COMM_BLOCKING and NCCL_P2P_DISABLE. NVIDIA's library reads some variables only once, so each value has its own scenario.

#include "parity.h"

static void use_and_destroy(ncclComm_t comm) {
  CHECK(sums(comm));
  OK(ncclCommDestroy(comm));
}

static ncclUniqueId new_id(void) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

SCENARIO(no_gpu_comm_id_decides_the_id, 2) {
  setenv("NCCL_COMM_ID", unused_address(), 1);
  const ncclUniqueId own = new_id(), first = id_from_first("id");
  CHECK(memcmp(&own, &first, sizeof own) == 0);

  // Making an ID neither listens at the address nor connects to it.
  setenv("NCCL_COMM_ID", "127.0.0.1:29501", 1);
  const ncclUniqueId other = new_id();
  CHECK(memcmp(&own, &other, sizeof own) != 0);
}

SCENARIO(no_gpu_malformed_comm_id_is_invalid, 1) {
  ncclUniqueId id;
  setenv("NCCL_COMM_ID", "[::1", 1);
  BAD(ncclGetUniqueId(&id));
}

SCENARIO(comm_id_is_needed_only_where_the_id_is_made, 3) {
  const char *address = unused_address();
  if (me == 0) setenv("NCCL_COMM_ID", address, 1);
  use_and_destroy(join());
}

SCENARIO(comm_id_lets_each_rank_make_the_id, 2) {
  ncclComm_t comm;
  setenv("NCCL_COMM_ID", unused_address(), 1);
  prepare();
  OK(ncclCommInitRank(&comm, processes, new_id(), me));
  use_and_destroy(comm);
}

// init_alone_at_first has the second rank come only after the first one's call has returned, which a blocking call would not.
static ncclComm_t init_alone_at_first(ncclConfig_t *config) {
  ncclComm_t comm;
  const ncclUniqueId id = id_from_first("id");
  if (me == 1) AWAIT("returned");
  const ncclResult_t result = ncclCommInitRankConfig(&comm, processes, id, me, config);
  if (me == 0) {
    GIVES(ncclInProgress, result);
    ANNOUNCE("returned");
  }
  OK(settled(comm));
  return comm;
}

SCENARIO(comm_blocking_0_overrides_the_config, 2) {
  ncclConfig_t config = blocking(1);
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  prepare();
  use_and_destroy(init_alone_at_first(&config));
}

SCENARIO(comm_blocking_0_needs_no_config, 2) {
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  prepare();
  use_and_destroy(init_alone_at_first(NULL));
}

// ncclCommInitRank takes no config, and its callers do not poll.
SCENARIO(comm_blocking_0_leaves_init_rank_blocking, 2) {
  ncclResult_t state;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  ncclComm_t comm = join();
  OK(ncclCommGetAsyncError(comm, &state));
  OK(state);
  use_and_destroy(comm);
}

SCENARIO(comm_blocking_1_overrides_the_config, 2) {
  ncclComm_t comm, child;
  ncclConfig_t config = blocking(0);
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  prepare();
  OK(ncclCommInitRankConfig(&comm, processes, id_from_first("id"), me, &config));
  OK(ncclCommSplit(comm, 0, me, &child, &config));
  CHECK(sums(child));
  OK(ncclCommFinalize(child));
  OK(ncclCommDestroy(child));
  use_and_destroy(comm);
}

// shared_bytes sums a buffer that CUDA IPC cannot export, and returns the GPU memory that the communicator then has for sharing.
// In tutti that is a window, if ranks map each other's GPU memory, and otherwise nothing.
static uint64_t shared_bytes(ncclComm_t comm) {
  int *buffer = fill(allocate_unshareable(COUNT), COUNT, me + 1);
  OK(sum(buffer, comm));
  CHECK(all_are(buffer, COUNT, total()));
  return statistic(comm, ncclStatGpuMemSuspend);
}

SCENARIO(p2p_disable_keeps_ranks_out_of_each_others_memory, 2) {
  setenv("NCCL_P2P_DISABLE", "1", 1);
  ncclComm_t comm = join();
  if (is_tutti()) CHECK(shared_bytes(comm) == 0);
  use_and_destroy(comm);
}

SCENARIO(p2p_disable_0_lets_ranks_map_each_others_memory, 2) {
  if (!is_tutti() || !on_gpu || separate_hosts()) skip("it shows only with tutti, on a GPU of one host");
  setenv("NCCL_P2P_DISABLE", "0", 1);
  ncclComm_t comm = join();
  CHECK(shared_bytes(comm) > 0);
  use_and_destroy(comm);
}
