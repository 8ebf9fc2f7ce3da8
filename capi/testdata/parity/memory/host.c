// Buffers in host memory, for a machine with no GPU.

#include "../parity.h"

const bool on_gpu = false;

cudaStream_t stream(void) { return NULL; }

int *allocate(size_t count) { return malloc(count * sizeof(int)); }

int *allocate_unshareable(size_t count) { return allocate(count); }

void copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

size_t free_gpu_memory(void) { return 0; }
