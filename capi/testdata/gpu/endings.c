// How communicators on a GPU end: by a failure, by a lack of memory, and before a reset. It knows only NVIDIA's header.

#include "../scenario.h"

#include <cuda_runtime.h>
#include <pthread.h>

enum { COUNT = 1 << 20 };

static ncclComm_t comm;
static cudaStream_t stream;
static int *data;

static void sum(ncclComm_t on, int ranks) {
  int last = 0;
  CHECK(!cudaMemsetAsync(data, 1, COUNT * sizeof *data, stream));
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, on, stream));
  CHECK(!cudaMemcpyAsync(&last, data + COUNT - 1, sizeof last, cudaMemcpyDeviceToHost, stream) && !cudaStreamSynchronize(stream));
  CHECK(last == ranks * 0x01010101);
}

static void start(void) {
  CHECK(!cudaSetDevice(0) && !cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) && !cudaMalloc((void **)&data, COUNT * sizeof *data));
  comm = world(processes);
  sum(comm, processes);
}

static void is_held(void) {
  usleep(200000);
  CHECK(cudaStreamQuery(stream) == cudaErrorNotReady);
}

// lose_the_peer returns in process 0, once its operation has failed.
static void lose_the_peer(void) {
  if (me == 1) {
    AWAIT("queued");
    die();
  }
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  ANNOUNCE("queued");
  while (settled(comm) == ncclSuccess) usleep(1000);
  SAYS("rank 1");
  is_held();
}

SCENARIO(revoke_lets_the_stream_go_on, 2) {
  start();
  lose_the_peer();
  GIVES(ncclRemoteError, ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  OK(ncclCommRevoke(comm, 0));
  CHECK(!cudaStreamSynchronize(stream));
  OK(ncclCommDestroy(comm));
}

SCENARIO(only_an_aborting_shrink_lets_it_go_on, 2) {
  ncclComm_t child;
  start();
  lose_the_peer();
  OK(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclCommDestroy(child));
  GIVES(ncclRemoteError, settled(comm));
  is_held();
  OK(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_ABORT));
  OK(settled(comm));
  sum(child, 1);
}

SCENARIO(destroy_lets_it_go_on_and_reports_the_failure, 2) {
  start();
  lose_the_peer();
  GIVES(ncclRemoteError, ncclCommFinalize(comm));
  is_held();
  GIVES(ncclRemoteError, ncclCommDestroy(comm));
  CHECK(!cudaStreamSynchronize(stream));
}

SCENARIO(a_held_stream_does_not_block_the_exit, 2) {
  start();
  lose_the_peer();
}

static void free_the_data(void) { CHECK(!cudaFree(data)); }

SCENARIO(a_held_stream_only_delays_an_exit_handler, 2) {
  start();
  CHECK(!atexit(free_the_data));
  lose_the_peer();
}

SCENARIO(a_group_holds_its_later_calls_behind_one_that_failed, 2) {
  start();
  ncclComm_t other = world(2);
  if (me == 1) OK(ncclCommRevoke(comm, 0));
  while (me == 0 && settled(comm) == ncclSuccess) usleep(1000);
  OK(ncclGroupStart());
  if (me == 0) OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  OK(ncclBcast(data, COUNT, ncclInt, 0, other, stream));
  GIVES(me == 0 ? ncclRemoteError : ncclSuccess, ncclGroupEnd());
  is_held();
  meet("held");
  OK(ncclCommAbort(other));
  OK(ncclCommAbort(comm));
}

SCENARIO(one_thread_mixes_pinned_and_device_memory_of_two_ranks, 1) {
  ncclComm_t on_device[2], on_host[2];
  cudaStream_t streams[2];
  int *pinned;
  start();
  OK(ncclCommInitAll(on_device, 2, (int[]){0, 0}));
  OK(ncclCommInitAll(on_host, 2, (int[]){0, 0}));
  CHECK(!cudaMallocHost((void **)&pinned, 2 * sizeof *pinned));
  for (int i = 0; i < 2; i++) {
    CHECK(!cudaStreamCreateWithFlags(streams + i, cudaStreamNonBlocking));
    CHECK(!cudaMemcpyAsync(pinned + i, data, sizeof *pinned, cudaMemcpyDeviceToHost, streams[i]));
  }
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) {
    OK(ncclAllReduce(data + 1 + i, data + 1 + i, 1, ncclInt, ncclSum, on_device[i], streams[i]));
    OK(ncclAllReduce(pinned + i, pinned + i, 1, ncclInt, ncclSum, on_host[i], streams[i]));
  }
  OK(ncclGroupEnd());
  CHECK(!cudaDeviceSynchronize() && pinned[0] == 0x02020202 && pinned[1] == 0x02020202);
}

static void *abort_soon(void *unused) {
  usleep(300000);
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  OK(ncclCommAbort(comm));
  return unused;
}

SCENARIO(an_abort_frees_a_thread_that_has_locked_the_driver, 2) {
  pthread_t watchdog;
  start();
  lose_the_peer();
  CHECK(!pthread_create(&watchdog, NULL, abort_soon, NULL));
  CHECK(!cudaFree(data) && !pthread_join(watchdog, NULL));
}

SCENARIO(an_abort_frees_a_thread_that_has_filled_the_stream, 2) {
  pthread_t watchdog;
  start();
  if (me == 1) {
    AWAIT("aborted");
    return;
  }
  CHECK(!pthread_create(&watchdog, NULL, abort_soon, NULL));
  int calls = 0;
  while (calls < 100000 && ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream) == ncclSuccess) calls++;
  CHECK(calls < 100000 && !pthread_join(watchdog, NULL) && !cudaStreamSynchronize(stream));
  ANNOUNCE("aborted");
}

SCENARIO(the_abort_of_a_watchdog_that_will_exit_leaves_it_held, 2) {
  pthread_t watchdog;
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", 1);
  start();
  lose_the_peer();
  CHECK(!pthread_create(&watchdog, NULL, abort_soon, NULL) && !pthread_join(watchdog, NULL));
  is_held();
  CHECK(!cudaStreamSynchronize(stream));  // after 10 s, since the process is still there
}

SCENARIO(a_communicator_works_after_a_reset, 2) {
  for (int i = 0; i < 3; i++) {
    start();
    OK(i == 1 ? ncclCommAbort(comm) : ncclCommDestroy(comm));
    CHECK(!cudaDeviceReset());
    usleep(300000);
  }
}

SCENARIO(a_reset_without_a_destroy_does_no_harm, 2) {
  start();
  meet("summed");
  CHECK(!cudaDeviceReset());
  usleep(500000);
}

// fill_the_gpu leaves about that many bytes free.
static void *fill_the_gpu(size_t leave) {
  size_t available, total;
  void *filler = NULL;
  CHECK(!cudaMemGetInfo(&available, &total));
  for (size_t size = available - leave; size > available / 2 && cudaMalloc(&filler, size) != cudaSuccess;) size -= 1 << 20;
  CHECK(filler != NULL);
  return filler;
}

// CUDA IPC cannot export memory from a stream-ordered pool, so rank 1 needs its window of 64 MiB to share it.
SCENARIO(alone_a_lack_of_memory_is_the_error_of_the_call, 2) {
  const size_t size = (size_t)2 << 30;
  void *large;
  start();
  CHECK(!cudaMallocAsync(&large, size, stream) && !cudaStreamSynchronize(stream));
  if (me == 1) {
    AWAIT("queued");
    fill_the_gpu(32 << 20);
    GIVES(ncclUnhandledCudaError, ncclAllReduce(large, large, size, ncclChar, ncclSum, comm, stream));
    SAYS("out of memory");
  } else {
    OK(ncclAllReduce(large, large, size, ncclChar, ncclSum, comm, stream));
    ANNOUNCE("queued");
    while (settled(comm) == ncclSuccess) usleep(1000);
    SAYS("rank 1");
    is_held();
  }
  OK(ncclCommAbort(comm));
}

SCENARIO(alone_a_full_gpu_is_an_error_that_passes, 1) {
  ncclUniqueId id;
  CHECK(!cudaSetDevice(0));
  void *filler = fill_the_gpu(0);
  OK(ncclGetUniqueId(&id));
  GIVES(ncclUnhandledCudaError, ncclCommInitRank(&comm, 1, id, 0));
  SAYS("out of memory");
  CHECK(!cudaFree(filler));
  start();
}
