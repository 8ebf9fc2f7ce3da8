// This makes two communicators of one rank, so that a warning could come twice, and then prints the variables that its arguments name.

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  for (int i = 0; i < 2; i++) {
    ncclUniqueId id;
    ncclComm_t comm;
    if (ncclGetUniqueId(&id) != ncclSuccess || ncclCommInitRank(&comm, 1, id, 0) != ncclSuccess || ncclCommDestroy(comm) != ncclSuccess) {
      printf("failed: %s\n", ncclGetLastError(NULL));
      return 0;
    }
  }
  for (int i = 1; i < argc; i++) {
    const char *value = getenv(argv[i]);
    printf("%s=%s\n", argv[i], value ? value : "");
  }
  return 0;
}
