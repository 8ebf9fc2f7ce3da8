#include "harness.h"

#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/socket.h>

static bool shares_memory(void) {
  char line[512];
  bool found = false;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) found |= strstr(line, "memfd:tutti") != NULL;
  fclose(maps);
  return found;
}

SCENARIO(host_id, 2) {
  for (int apart = 1; apart >= 0; apart--) {
    setenv("NCCL_HOSTID", apart && me ? "b" : "a", 1);
    ncclComm_t comm = world(2);
    WORKS(comm, 2, me);
    CHECK(shares_memory() == !apart);
    OK(ncclCommDestroy(comm));
  }
}

static void set_to_a_free_address(const char *variable) {
  char address[32];
  if (me == 0) {  // on an address that nothing else uses, so that the port stays free
    sprintf(address, "127.77.%d.%d:29500", getpid() >> 8 & 255, getpid() % 254 + 1);
    post("address", address, sizeof address);
  }
  collect("address", address, sizeof address);
  setenv(variable, address, 1);
}

SCENARIO(init_from_env, 2) {
  ncclComm_t comm;
  GIVES(ncclInvalidUsage, tuttiCommInitFromEnv(&comm, NULL));
  set_to_a_free_address("TUTTI_RENDEZVOUS");
  setenv("TUTTI_RANK", me ? "1" : "0", 1), setenv("TUTTI_SIZE", "2", 1), setenv("TUTTI_SECRET", "a secret", 1);
  OK(tuttiCommInitFromEnv(&comm, NULL));
  WORKS(comm, 2, me);
  OK(ncclCommDestroy(comm));
}

SCENARIO(comm_id, 2) {
  ncclComm_t before = world(2), comm;
  ncclUniqueId id;
  set_to_a_free_address("NCCL_COMM_ID");
  GIVES(ncclInvalidUsage, ncclCommGetUniqueId(before, &id));
  for (int again = 0; again < 2; again++) {
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRank(&comm, 2, id, me));
    WORKS(comm, 2, me);
  }
  unsetenv("NCCL_COMM_ID");
  OK(ncclCommGetUniqueId(before, &id));
}

SCENARIO(debug_and_rdma_variables, 1) {
  char text[1 << 14] = "";
  const int kept = dup(2), log = memfd_create("log", 0);
  dup2(log, 2);
  ncclComm_t quiet = world(1), comm;
  const off_t before = lseek(log, 0, SEEK_CUR);
  setenv("NCCL_DEBUG", "INFO", 1), setenv("NCCL_IB_DISABLE", "1", 1), setenv("NCCL_IB_HCA", "^mlx5_1:1", 1), setenv("NCCL_IB_GID_INDEX", "3", 1);
  const ncclUniqueId id = shared_id("id", 0, NULL);
  const ncclResult_t made = ncclCommInitRank(&comm, 1, id, 0), refused = ncclCommCount(quiet, NULL);
  dup2(kept, 2);
  CHECK(pread(log, text, sizeof text - 1, 0) > 0 && before == 0 && made == ncclSuccess && refused == ncclInvalidArgument);
  CHECK(strstr(text, "NCCL version 2.32") && strstr(text, "INFO") && strstr(text, "NCCL WARN ncclCommCount"));
  setenv("NCCL_IB_GID_INDEX", "three", 1);
  BAD(ncclCommInitRank(&comm, 1, id, 0));
}

// listens_on reports whether a socket of this process is bound to an address.
static bool listens_on(const char *address) {
  for (int fd = 0; fd < 256; fd++) {
    struct sockaddr_in own = {0};
    if (!getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) && own.sin_family == AF_INET && own.sin_addr.s_addr == inet_addr(address)) return true;
  }
  return false;
}

// This runs in a network namespace where net1 has 10.0.1.1, and net10 has 10.0.10.1.
SCENARIO(namespaced_socket_ifname, 1) {
  const struct { const char *filter; bool net1, net10; } rows[] = {
      {"net", true, true}, {"net1", true, true}, {"=net1", true, false}, {"^=net1", false, true}, {"^net", false, false}, {"=none,net10", false, true},
  };
  unsetenv("TUTTI_IFACE");
  for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
    setenv("NCCL_SOCKET_IFNAME", rows[i].filter, 1);
    ncclComm_t comm = world(1);
    check(listens_on("10.0.1.1") == rows[i].net1 && listens_on("10.0.10.1") == rows[i].net10, rows[i].filter, __FILE__, __LINE__);
    OK(ncclCommDestroy(comm));
  }
  setenv("NCCL_SOCKET_IFNAME", "=net", 1);
  GIVES(ncclInvalidUsage, ncclGetUniqueId(&(ncclUniqueId){{0}}));
  SAYS("NCCL_SOCKET_IFNAME");
}
