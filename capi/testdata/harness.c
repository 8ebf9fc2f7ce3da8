#include "harness.h"

bool works(ncclComm_t comm, int size, int rank) {
  int its_size, its_rank, sum = rank + 1;
  return !ncclCommCount(comm, &its_size) && !ncclCommUserRank(comm, &its_rank) && !ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL) &&
         its_size == size && its_rank == rank && sum == size * (size + 1) / 2;
}

ncclUniqueId shared_id(const char *name, int maker, ncclComm_t parent) {
  ncclUniqueId id;
  if (me == maker) {
    OK(parent ? ncclCommGetUniqueId(parent, &id) : ncclGetUniqueId(&id));
    post(name, &id, sizeof id);
  }
  collect(name, &id, sizeof id);
  return id;
}
