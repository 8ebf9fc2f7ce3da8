/* Two processes sum host memory through NCCL's interface.
 *
 *   make lib
 *   cc examples/c/allreduce.c $(PKG_CONFIG_PATH=build/lib/pkgconfig pkg-config --cflags --libs tutti) -o /tmp/allreduce
 *   LD_LIBRARY_PATH=build/lib /tmp/allreduce */

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void must(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  int ends[2], status = 0;
  if (pipe(ends)) return 1;
  const int rank = fork() == 0; /* before the first call */

  ncclUniqueId id;
  if (rank == 0) must(ncclGetUniqueId(&id));
  close(ends[rank]);
  if ((rank == 0 ? write(ends[1], &id, sizeof id) : read(ends[0], &id, sizeof id)) != sizeof id) return 1;

  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  float values[] = {1 + (float)rank, 10 * (float)rank};
  must(ncclCommInitRankConfig(&comm, 2, id, rank, &config));
  must(ncclAllReduce(values, values, 2, ncclFloat, ncclSum, comm, NULL));
  must(ncclCommDestroy(comm));
  if (rank == 0) {
    printf("%g %g\n", values[0], values[1]);
    wait(&status);
  }
  return status != 0;
}
