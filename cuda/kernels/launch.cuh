// What every kernel has in common: its one argument, the state of its slot, and the event value that it stores at its end.

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// These are gpu.Threads and gpu.Slots.
constexpr u32 THREADS = 256;
constexpr u32 SLOTS = 1 << 16;

// Launch has the layout of gpu.Launch.
struct Launch {
  const u64 *job;            // in pinned host memory, and written after the launch was queued
  volatile u32 *abort_flag;  // in shared host memory, or null; a running byte for each slot follows it
  volatile u32 *event;       // in pinned host memory; the kernel stores value there when it ends
  u32 words, slot, value, unused;  // value is the event value
  u64 args[5];
};

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS, 4) name(const Launch launch)

// The thread blocks of a launch synchronize through the entry of its slot, which is zero again when the launch ends.
__device__ struct { u32 finished, claimed; volatile u32 order; } launches[SLOTS];

// is_last counts a thread block as finished, and reports whether it is the last of that many. One thread of the block
// calls it, after a barrier. In the last, the writes of all blocks are then visible to the host and to
// other GPUs, unless it is enough that they are within this one.
__device__ __forceinline__ bool is_last(const Launch &launch, u32 blocks, bool within_gpu = false) {
  if (blocks > 1 || within_gpu) __threadfence();
  if (blocks > 1 && atomicInc(&launches[launch.slot].finished, blocks - 1) != blocks - 1) return false;
  if (!within_gpu) __threadfence_system();
  return true;
}

// finish ends a kernel. The last thread block to call it stores the event value.
__device__ __forceinline__ void finish(const Launch &launch) {
  __syncthreads();
  if (threadIdx.x == 0 && is_last(launch, gridDim.x)) *launch.event = launch.value;
}

// Data passes once, and the host or another GPU may have written it since it was last read, even within one kernel.
template <class T>
__device__ __forceinline__ T load(const u8 *at) { return __ldcv((const T *)at); }
template <class T>
__device__ __forceinline__ void store(u8 *at, T value) { __stcg((T *)at, value); }

// load_any and store_any need no alignment.
template <class T>
__device__ __forceinline__ T load_any(const u8 *at) {
  if ((u64)at % sizeof(T) == 0) return load<T>(at);
  u64 bits = 0;
  for (u32 i = 0; i < sizeof(T); i++) bits |= (u64)load<u8>(at + i) << 8 * i;
  return bits;
}
template <class T>
__device__ __forceinline__ void store_any(u8 *at, T bits) {
  if ((u64)at % sizeof(T) == 0) return store(at, bits);
  for (u32 i = 0; i < sizeof(T); i++) store<u8>(at + i, (u64)bits >> 8 * i);
}
