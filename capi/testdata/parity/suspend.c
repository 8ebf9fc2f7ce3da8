// ncclCommSuspend gives a communicator's GPU memory back, ncclCommResume takes it again, and ncclCommMemStats reports it.

#include "parity.h"

SCENARIO(no_gpu_suspension_needs_a_communicator, 1) {
  IMPORT(ncclCommSuspend);
  IMPORT(ncclCommResume);
  IMPORT(ncclCommMemStats);
  BAD(ncclCommSuspend(NULL, NCCL_SUSPEND_MEM));
  BAD(ncclCommResume(NULL));
  BAD(ncclCommMemStats(NULL, ncclStatGpuMemTotal, &(uint64_t){0}));
}

SCENARIO(suspend_and_resume_take_turns, 2) {
  IMPORT(ncclCommSuspend);
  IMPORT(ncclCommResume);
  IMPORT(ncclCommMemStats);
  ncclComm_t comm = join();
  BAD(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL));
  BAD(ncclCommMemStats(comm, (ncclCommMemStat_t)99, &(uint64_t){0}));
  OK(ncclCommSuspend(comm, 0));  // With no flag it suspends nothing.
  for (int round = 0; round < 2; round++) {
    CHECK(statistic(comm, ncclStatGpuMemSuspended) == 0);
    GIVES(ncclInvalidUsage, ncclCommResume(comm));
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1);
    GIVES(ncclInvalidUsage, ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    OK(ncclCommResume(comm));
    CHECK(sums(comm));
  }
  OK(ncclCommDestroy(comm));
}

// This reads the free memory of the whole GPU, so nothing else may run there meanwhile.
SCENARIO(alone_suspend_gives_memory_back, 2) {
  enum { LARGE = 16 << 20 };
  IMPORT(ncclCommSuspend);
  IMPORT(ncclCommResume);
  ncclComm_t comm = join();
  int *buffer = fill(allocate_unshareable(LARGE), LARGE, me + 1);
  OK(ncclAllReduce(buffer, buffer, LARGE, ncclInt, ncclSum, comm, stream()));
  CHECK(all_are(buffer, LARGE, total()));

  const uint64_t held = statistic(comm, ncclStatGpuMemSuspend);
  CHECK(statistic(comm, ncclStatGpuMemTotal) == held + statistic(comm, ncclStatGpuMemPersist));
  // On one host, a rank that does not launch the kernel needs its window on the GPU. Between hosts a rank needs only host memory.
  if (on_gpu && !separate_hosts() && me == 1) CHECK(held > 0);
  const size_t before = free_gpu_memory();
  meet("all have measured");
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  meet("all have suspended");
  const size_t after = free_gpu_memory();
  if (on_gpu && me == 1) printf("a rank held %zu KiB, and the GPU got back %zd KiB\n", (size_t)held >> 10, (ssize_t)(after - before) / 1024);
  CHECK(after >= before + held);
  meet("all have measured again");

  OK(ncclCommResume(comm));
  OK(ncclAllReduce(buffer, buffer, LARGE, ncclInt, ncclSum, comm, stream()));
  CHECK(all_are(buffer, LARGE, processes * total()));
  OK(ncclCommDestroy(comm));
}
