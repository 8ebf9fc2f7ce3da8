// Every collective on a program's own streams, by processes that share a GPU. It knows only NVIDIA's header and library.
// Usage: streams RANKS

#include <nccl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

static int rank, ranks;
static ncclComm_t comm;
static cudaStream_t stream, other;
static float *src, *dst;
constexpr int BLOCK = 100003;

#define CHECK(holds) \
  if (!(holds)) fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, ncclGetLastError(NULL)), _exit(1)
#define OK(call) CHECK((call) == 0)

// fill is slow, so that a call that ignored its stream would read too early.
__global__ void fill(float *data, int count, float first) {
  for (const long long began = clock64(); clock64() - began < 2000000;) continue;
  for (int i = threadIdx.x; i < count; i += blockDim.x) data[i] = first + i / BLOCK;
}

// Block b of rank r is 10r + b.
static void prepare(cudaStream_t on = stream) {
  OK(cudaMemsetAsync(src, 0, ranks * BLOCK * sizeof(float), on));
  fill<<<1, 1024, 0, on>>>(src, ranks * BLOCK, 10 * rank);
}

template <class Want>
static bool holds(int blocks, Want want, cudaStream_t on = stream) {
  std::vector<float> got(blocks * BLOCK + 1);
  OK(cudaMemcpyAsync(got.data(), dst, blocks * BLOCK * sizeof(float), cudaMemcpyDeviceToHost, on));
  OK(cudaStreamSynchronize(on));
  for (int i = 0; i < blocks * BLOCK; i++) {
    if (got[i] != want(i / BLOCK)) return false;
  }
  return true;
}
#define GIVES(call, blocks, value) \
  prepare();                       \
  OK(call);                        \
  CHECK(holds(blocks, [&](int b) { return value; }))

static void collectives() {
  const int n = ranks, last = n - 1, tens = 5 * n * last;
  GIVES(ncclAllReduce(src, dst, n * BLOCK, ncclFloat, ncclSum, comm, stream), n, tens + n * b);
  GIVES(ncclReduce(src, dst, BLOCK, ncclFloat, ncclMax, 1, comm, stream), rank == 1, 10 * last);
  GIVES(ncclReduceScatter(src, dst, BLOCK, ncclFloat, ncclAvg, comm, stream), 1, 5 * last + rank);
  GIVES(ncclBroadcast(src, dst, n * BLOCK, ncclFloat, last, comm, stream), n, 10 * last + b);
  GIVES(ncclAllGather(src, dst, BLOCK, ncclFloat, comm, stream), n, 10 * b);
  GIVES(ncclAlltoAll(src, dst, BLOCK, ncclFloat, comm, stream), n, 10 * b + rank);
  GIVES(ncclGather(src + BLOCK, dst, BLOCK, ncclFloat, 0, comm, stream), rank ? 0 : n, 10 * b + 1);
  GIVES(ncclScatter(src, dst, BLOCK, ncclFloat, 1, comm, stream), 1, 10 + rank);
  GIVES(ncclBcast(dst, BLOCK, ncclFloat, 1, comm, stream), 1, 11);
}

static void group_on_two_streams() {
  const int before = (rank + ranks - 1) % ranks;
  prepare(other);
  OK(ncclGroupStart());
  OK(ncclRecv(dst, BLOCK, ncclFloat, before, comm, stream));
  OK(ncclSend(src, BLOCK, ncclFloat, (rank + 1) % ranks, comm, other));
  OK(ncclGroupEnd());
  CHECK(holds(1, [&](int) { return 10 * before; }, other));
}

static void scalar_on_the_device() {
  float *scalar;
  ncclRedOp_t op;
  OK(ncclMemAlloc((void **)&scalar, sizeof *scalar));
  OK(ncclRedOpCreatePreMulSum(&op, scalar, ncclFloat, ncclScalarDevice, comm));
  fill<<<1, 1, 0, stream>>>(scalar, 1, rank == 1 ? 3 : 0);
  GIVES(ncclAllReduce(src, dst, BLOCK, ncclFloat, op, comm, stream), 1, 30);
  OK(ncclMemFree(scalar));
}

static void pinned_host_memory() {
  float *pinned;
  OK(cudaMallocHost(&pinned, sizeof *pinned));
  *pinned = 0;
  fill<<<1, 1, 0, stream>>>(pinned, 1, 7);
  OK(ncclAllReduce(pinned, pinned, 1, ncclFloat, ncclSum, comm, stream));
  OK(cudaStreamSynchronize(stream));
  CHECK(*pinned == 7 * ranks);
}

static void replays_of_a_graph() {
  cudaGraph_t graph;
  cudaGraphExec_t launchable;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(ncclAllGather(src, dst, BLOCK, ncclFloat, comm, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&launchable, graph, 0));
  for (int replay = 0; replay < 3; replay++) {
    fill<<<1, 1024, 0, stream>>>(src, BLOCK, 10 * rank + replay);
    OK(cudaGraphLaunch(launchable, stream));
    CHECK(holds(ranks, [&](int block) { return 10 * block + replay; }));
  }
  OK(cudaGraphExecDestroy(launchable));
  OK(cudaGraphDestroy(graph));
}

static void a_death_and_a_shrink() {
  ncclResult_t state = ncclSuccess;
  ncclComm_t smaller;
  int last = ranks - 1;
  if (rank == last) usleep(300000), raise(SIGKILL);
  ncclAllReduce(src, dst, BLOCK, ncclFloat, ncclSum, comm, stream);
  while (state == ncclSuccess) OK(ncclCommGetAsyncError(comm, &state));
  CHECK(state == ncclRemoteError);
  OK(ncclCommShrink(comm, &last, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
  OK(cudaStreamSynchronize(stream));
  OK(ncclCommAbort(comm));
  GIVES(ncclAllGather(src, dst, BLOCK, ncclFloat, smaller, stream), last, 10 * b);
  OK(ncclCommDestroy(smaller));
}

struct Board {
  ncclUniqueId id;
  volatile int posted;
};

static void play(Board *board) {
  int device, sum = 1;
  OK(cudaSetDevice(0));
  if (rank == 0) {
    OK(ncclGetUniqueId(&board->id));
    board->posted = 1;
  }
  while (!board->posted) usleep(1000);
  OK(ncclCommInitRank(&comm, ranks, board->id, rank));
  CHECK(!ncclCommCuDevice(comm, &device) && device == 0);
  OK(cudaMalloc(&src, ranks * BLOCK * sizeof(float)) || cudaMalloc(&dst, ranks * BLOCK * sizeof(float)));
  OK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  for (cudaStream_t each : {cudaStream_t(0), cudaStreamPerThread, other}) stream = each, collectives();
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  group_on_two_streams();
  scalar_on_the_device();
  pinned_host_memory();
  replays_of_a_graph();
  CHECK(!ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, stream) && sum == ranks);
  a_death_and_a_shrink();
}

int main(int argc, char **argv) {
  Board *board = (Board *)mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ranks = argc > 1 ? atoi(argv[1]) : 2;
  for (rank = 0; rank < ranks; rank++) {
    if (fork() == 0) return alarm(60), play(board), 0;
  }
  int sound = 0;
  for (int status; wait(&status) > 0;) sound += status == 0;
  printf("%d of %d survivors passed\n", sound, ranks - 1);
  return sound != ranks - 1;
}
