// Buffers on the first GPU, which all processes share.

#include "../parity.h"

#include <cuda_runtime.h>

#define CUDA(call) cuda_check(call, __LINE__)
static void cuda_check(cudaError_t error, int line) { check(error == cudaSuccess, cudaGetErrorString(error), __FILE__, line); }

const bool on_gpu = true;

cudaStream_t stream(void) {
  static cudaStream_t own;
  if (!own) CUDA(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
  return own;
}

int *allocate(size_t count) {
  void *buffer;
  CUDA(cudaMalloc(&buffer, count * sizeof(int)));
  return buffer;
}

int *allocate_unshareable(size_t count) {
  void *buffer;
  CUDA(cudaMallocAsync(&buffer, count * sizeof(int), stream()));
  return buffer;
}

void copy(void *to, const void *from, size_t bytes) {
  CUDA(cudaStreamSynchronize(stream()));
  CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  CUDA(cudaStreamSynchronize(stream()));
}

size_t free_gpu_memory(void) {
  size_t available, all;
  CUDA(cudaMemGetInfo(&available, &all));
  return available;
}
