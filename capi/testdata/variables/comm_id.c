// NCCL_COMM_ID, and the IDs that are made under it.

#include "../harness.h"

static ncclComm_t join(ncclUniqueId id) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, processes, id, me));
  WORKS(comm, processes, me);
  return comm;
}

// id_of_last returns an ID that the last process makes under NCCL_COMM_ID, which it then unsets.
static ncclUniqueId id_of_last(const char *address) {
  if (me == processes - 1) setenv("NCCL_COMM_ID", address, 1);
  const ncclUniqueId id = shared_id("id", processes - 1, NULL);
  unsetenv("NCCL_COMM_ID");
  return id;
}

SCENARIO(the_id_carries_the_address, 3) {
  const ncclUniqueId id = id_of_last(unused_address());
  join(id);
  // The ID wins over a variable that names another place.
  if (me == 1) setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
  join(id);
}

SCENARIO(an_ordinary_id_wins_over_the_variable, 2) {
  const ncclUniqueId id = id_from_first("id");
  const char *address = unused_address();
  if (me == 1) setenv("NCCL_COMM_ID", address, 1);
  join(id);
}

SCENARIO(the_variable_serves_without_an_id, 2) {
  setenv("NCCL_COMM_ID", unused_address(), 1);
  join((ncclUniqueId){{0}});
}

SCENARIO(the_id_does_not_give_the_secret_away, 2) {
  const char *address = unused_address();
  setenv("TUTTI_SECRET", "a secret", 1);
  const ncclUniqueId id = id_of_last(address);
  ncclUniqueId other;
  ncclComm_t comm;
  if (me == 1) {
    unsetenv("TUTTI_SECRET");
    GIVES(ncclInvalidUsage, ncclCommInitRank(&comm, 2, id, me));
    SAYS("TUTTI_SECRET");

    setenv("TUTTI_SECRET", "another secret", 1);
    OK(tuttiSetTimeout(300));
    GIVES(ncclTimeout, ncclCommInitRank(&comm, 2, id, me));
    OK(tuttiSetTimeout(0));

    setenv("NCCL_COMM_ID", address, 1);
    OK(ncclGetUniqueId(&other));
    CHECK(memcmp(&id, &other, sizeof id) == 0);
    unsetenv("NCCL_COMM_ID");
    setenv("TUTTI_SECRET", "a secret", 1);
  }
  join(id);
}

SCENARIO(an_address_that_does_not_fit_is_asked_for, 1) {
  char address[160];
  snprintf(address, sizeof address, "%060d.%060d.invalid:29500", 0, 0);
  const ncclUniqueId id = id_of_last(address);
  ncclComm_t comm;
  GIVES(ncclInvalidUsage, ncclCommInitRank(&comm, 1, id, 0));
  SAYS("NCCL_COMM_ID");
  setenv("NCCL_COMM_ID", unused_address(), 1);
  join(id);
}

SCENARIO(a_bad_address_is_named, 1) {
  setenv("NCCL_COMM_ID", "127.0.0.1", 1);
  BAD(ncclGetUniqueId(&(ncclUniqueId){{0}}));
  SAYS("NCCL_COMM_ID");
  SAYS("host:port");
}
