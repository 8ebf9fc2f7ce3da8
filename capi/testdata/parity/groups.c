// How a group ends: after a bad call, or by ncclGroupSimulateEnd.

#include "parity.h"

#define NO_GROUP_IS_OPEN() GIVES(ncclInvalidUsage, ncclGroupEnd())

static ncclResult_t bad_call(void) { return ncclAllReduce(NULL, NULL, 1, ncclInt, ncclSum, NULL, NULL); }

SCENARIO(no_gpu_bad_call_fails_its_group_and_no_other, 1) {
  OK(ncclGroupStart());
  BAD(bad_call());
  BAD(ncclGroupEnd());
  NO_GROUP_IS_OPEN();

  BAD(bad_call());
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
}

SCENARIO(no_gpu_bad_call_fails_only_the_outermost_end, 1) {
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  BAD(ncclSend(NULL, 1, ncclInt, 0, NULL, NULL));
  OK(ncclGroupEnd());
  BAD(ncclGroupEnd());
  NO_GROUP_IS_OPEN();
}

SCENARIO(no_gpu_bad_query_does_not_fail_its_group, 1) {
  int size;
  OK(ncclGroupStart());
  BAD(ncclCommCount(NULL, &size));
  OK(ncclGroupEnd());
}

SCENARIO(failed_group_runs_none_of_its_calls, 2) {
  ncclComm_t comm = join();
  int *before = term(), *after = term();
  OK(ncclGroupStart());
  OK(sum(before, comm));
  BAD(ncclBroadcast(before, before, COUNT, ncclInt, processes, comm, stream()));
  OK(sum(after, comm));
  BAD(ncclGroupEnd());
  CHECK(all_are(before, COUNT, me + 1) && all_are(after, COUNT, me + 1));

  OK(ncclGroupStart());
  OK(sum(before, comm));
  BAD(ncclCommSplit(comm, 0, me, NULL, NULL));
  BAD(ncclGroupEnd());
  CHECK(all_are(before, COUNT, me + 1));

  CHECK(sums(comm));
  OK(ncclCommDestroy(comm));
}

SCENARIO(no_gpu_simulation_closes_one_level, 1) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  GIVES(ncclInvalidUsage, ncclGroupSimulateEnd(&info));
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclGroupSimulateEnd(&info));
  OK(ncclGroupSimulateEnd(&info));
  NO_GROUP_IS_OPEN();

  OK(ncclGroupStart());
  OK(ncclGroupSimulateEnd(NULL));
  NO_GROUP_IS_OPEN();
}

SCENARIO(no_gpu_failed_simulation_closes_the_group, 1) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER, uninitialized = {.size = sizeof uninitialized};
  OK(ncclGroupStart());
  BAD(ncclGroupSimulateEnd(&uninitialized));
  NO_GROUP_IS_OPEN();

  OK(ncclGroupStart());
  BAD(bad_call());
  BAD(ncclGroupSimulateEnd(&info));
  NO_GROUP_IS_OPEN();
}

static float estimate(int *buffer, size_t count, ncclComm_t comm) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(buffer, buffer, count, ncclInt, ncclSum, comm, stream()));
  OK(ncclGroupSimulateEnd(&info));
  return info.estimatedTime;
}

SCENARIO(simulation_gives_a_time_and_runs_nothing, 2) {
  enum { LARGE = 4 << 20 };
  ncclComm_t comm = join();
  int *buffer = fill(allocate(LARGE), LARGE, me + 1);
  const float small = estimate(buffer, 1, comm), large = estimate(buffer, LARGE, comm);
  CHECK(small > 0 && large > small);
  CHECK(large > 10 && large < 1e6);  // The unit is the microsecond, and 16 MiB take between 10 µs and 1 s on any link.

  CHECK(sums(comm));
  CHECK(all_are(buffer, LARGE, me + 1));
  OK(ncclCommDestroy(comm));
}
