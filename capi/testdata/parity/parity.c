#include "parity.h"

#include <dlfcn.h>

int *fill(int *buffer, size_t count, int value) {
  int *values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++) values[i] = value;
  copy(buffer, values, count * sizeof *values);
  free(values);
  return buffer;
}

bool all_are(const int *buffer, size_t count, int value) {
  int *values = malloc(count * sizeof *values);
  copy(values, buffer, count * sizeof *values);
  size_t right = 0;
  while (right < count && values[right] == value) right++;
  if (right < count) fprintf(stderr, "element %zu is %d, want %d\n", right, values[right], value);
  free(values);
  return right == count;
}

int *term(void) { return fill(allocate(COUNT), COUNT, me + 1); }

int total(void) { return processes * (processes + 1) / 2; }

ncclResult_t sum(int *buffer, ncclComm_t comm) { return ncclAllReduce(buffer, buffer, COUNT, ncclInt, ncclSum, comm, stream()); }

bool sums(ncclComm_t comm) {
  int *buffer = term();
  ncclResult_t result = sum(buffer, comm);
  if (result == ncclInProgress) result = settled(comm);
  OK(result);
  return all_are(buffer, COUNT, total());
}

bool separate_hosts(void) { return getenv("PARITY_SEPARATE_HOSTS") != NULL; }

void prepare(void) {
  char host[32];
  sprintf(host, "host-%d", me);
  if (separate_hosts()) setenv("NCCL_HOSTID", host, 1);
  stream();  // On a GPU this makes the thread's CUDA context.
}

ncclComm_t join(void) {
  prepare();
  return world(processes);
}

bool is_tutti(void) { return dlsym(RTLD_DEFAULT, "tuttiBarrier") != NULL; }

void *find_or_skip(const char *function) {
  void *found = dlsym(RTLD_DEFAULT, function);
  if (found) return found;
  char reason[128];
  sprintf(reason, "the library lacks %s", function);
  skip(reason);
}

uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
  IMPORT(ncclCommMemStats);
  uint64_t value = UINT64_MAX;
  OK(ncclCommMemStats(comm, which, &value));
  CHECK(value != UINT64_MAX);
  return value;
}
