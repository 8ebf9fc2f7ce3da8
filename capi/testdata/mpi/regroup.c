// Four processes of mpirun's grow, shrink, abort and grow again, with IDs that MPI carries.

#include <mpi.h>
#include <nccl.h>
#include <stdio.h>

static int me;

#define MUST(holds) \
  if (!(holds)) fprintf(stderr, "process %d, line %d: %s\n", me, __LINE__, ncclGetLastError(NULL)), MPI_Abort(MPI_COMM_WORLD, 1)

static ncclUniqueId broadcast_id(int maker, ncclComm_t parent) {
  ncclUniqueId id;
  if (me == maker) MUST((parent ? ncclCommGetUniqueId(parent, &id) : ncclGetUniqueId(&id)) == ncclSuccess);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, maker, MPI_COMM_WORLD);
  return id;
}

// members returns a bit for each process in a communicator.
static int members(ncclComm_t comm) {
  int bits = 1 << me;
  return ncclAllReduce(&bits, &bits, 1, ncclInt, ncclSum, comm, NULL) == ncclSuccess ? bits : -1;
}

int main(int argc, char **argv) {
  ncclComm_t pair = NULL, four, three = NULL, two = NULL, again;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &me);

  ncclUniqueId id = broadcast_id(0, NULL);
  if (me < 2) MUST(!ncclCommInitRank(&pair, 2, id, me) && members(pair) == 0x3);
  id = broadcast_id(1, pair);
  MUST(!ncclCommGrow(pair, 4, &id, pair ? -1 : me, &four, NULL) && members(four) == 0xf);
  if (me != 0) MUST(!ncclCommShrink(four, (int[]){0}, 1, &three, NULL, NCCL_SHRINK_DEFAULT) && members(three) == 0xe);
  MPI_Barrier(MPI_COMM_WORLD);

  if (me == 2) MUST(!ncclCommAbort(three));
  if (me % 2) MUST(members(three) == -1 && !ncclCommShrink(three, (int[]){1}, 1, &two, NULL, NCCL_SHRINK_ABORT) && members(two) == 0xa);
  id = broadcast_id(3, two);
  MUST(!ncclCommGrow(two, 4, two ? NULL : &id, two ? -1 : 2 + me / 2, &again, NULL) && members(again) == 0xf);
  MUST(!ncclCommDestroy(again) && !ncclCommDestroy(four));
  return MPI_Finalize();
}
