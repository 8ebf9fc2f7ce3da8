// What every kernel has in common: its one argument, the check of the abort flag, and the event value that it stores at its end.

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// These are gpu.Threads and gpu.Slots.
constexpr u32 THREADS = 256;
constexpr u32 SLOTS = 1000;

// Launch has the layout of gpu.Launch.
struct Launch {
  const u64 *job;            // in pinned host memory, and written after the launch was queued
  volatile u32 *abort_flag;  // in shared host memory, or null; a running word for each slot follows it
  volatile u32 *event;       // in pinned host memory; the kernel stores value there when it ends
  u32 words, slot, value, unused;  // value is the event value
  u64 args[5];
};

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS, 4) name(const Launch launch)

enum Verdict { PENDING, PROCEED, ABORTED };

// The thread blocks of a launch synchronize through the entry of its slot, which is zero again when the launch ends.
__device__ struct { u32 entered, finished; volatile u32 verdict; } launches[SLOTS];

// finish ends a kernel. The last thread block to call it clears the running word, and stores the event value.
__device__ __forceinline__ void finish(const Launch &launch) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc(&launches[launch.slot].finished, gridDim.x - 1) != gridDim.x - 1) return;
    launches[launch.slot].verdict = PENDING;
  }
  __threadfence_system();
  if (launch.abort_flag) launch.abort_flag[1 + launch.slot] = 0;
  *launch.event = launch.value;
}

// check_abort_flag sets the kernel's running word, and then reads the abort flag. A rank that takes its buffers
// back sets the flag, and then reads the running words. So at least one of the two sees the other.
__device__ __forceinline__ Verdict check_abort_flag(const Launch &launch) {
  if (!launch.abort_flag) return PROCEED;
  launch.abort_flag[1 + launch.slot] = 1;
  __threadfence_system();
  return launch.abort_flag[0] ? ABORTED : PROCEED;
}

// enter returns the job, or null if the abort flag is set. Reads of one line of host memory are served in turn, at a
// microsecond each. So only the first thread block reads the flag and the job, and copies the job to the job cache at args[0].
__device__ __forceinline__ const u64 *enter(const Launch &launch) {
  constexpr u32 CACHED = 512, WARP = 32;
  __shared__ u64 cache[CACHED];
  __shared__ bool first;
  __shared__ u32 verdict;
  auto &state = launches[launch.slot];
  u64 *const job_cache = (u64 *)launch.args[0];
  const bool alone = gridDim.x == 1, fits = launch.words <= CACHED;
  if (!alone) {
    if (threadIdx.x == 0) first = atomicInc(&state.entered, gridDim.x - 1) == 0;
    __syncthreads();
  }
  if (alone || first) {
    if (threadIdx.x == 0) verdict = check_abort_flag(launch);
    for (u32 i = threadIdx.x - WARP; threadIdx.x >= WARP && i < launch.words; i += THREADS - WARP) {
      const u64 word = __ldcv(launch.job + i);
      if (fits) cache[i] = word;
      job_cache[i] = word;
    }
    __syncthreads();
    if (threadIdx.x == 0 && !alone) __threadfence(), state.verdict = verdict;
  } else {
    if (threadIdx.x == 0) {
      while ((verdict = state.verdict) == PENDING) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
    for (u32 i = threadIdx.x; fits && i < launch.words; i += THREADS) cache[i] = __ldcg(job_cache + i);
    __syncthreads();
  }
  return verdict == ABORTED ? nullptr : fits ? cache : job_cache;
}

// Task is a part of a job: it combines some inputs, or copies one, to some outputs.
struct Task {
  const u64 *words;
  __device__ u64 bytes() const { return words[0]; }
  __device__ u32 inputs() const { return words[1]; }
  __device__ u32 outputs() const { return words[2]; }
  __device__ const u8 *input(u32 i) const { return (const u8 *)words[3 + i]; }
  __device__ u8 *output(u32 i) const { return (u8 *)words[3 + inputs() + i]; }
  __device__ Task next() const { return {words + 3 + inputs() + outputs()}; }
  // misalignment has the low bits that any of its addresses has.
  __device__ u32 misalignment() const {
    u32 bits = 0;
    for (u32 i = 0; i < inputs() + outputs(); i++) bits |= words[3 + i];
    return bits % 16;
  }
};

// Job is a count of tasks, a reduction, a count of weights, the weights, and the tasks.
struct Job {
  const u64 *words;
  __device__ u32 op() const { return words[1]; }
  __device__ u64 weight(u32 input) const { return words[3 + input]; }

  // each_tile deals the tiles of all tasks to the blocks in turn.
  template <u64 TILE, class Work>
  __device__ __forceinline__ void each_tile(Work work) const {
    if (!words) return;
    Task task{words + 3 + words[2]};
    u64 tile = blockIdx.x;
    for (u32 left = words[0]; left > 0; left--, task = task.next()) {
      const u64 tiles = (task.bytes() + TILE - 1) / TILE;
      const u32 misalignment = tile < tiles ? task.misalignment() : 0;
      for (; tile < tiles; tile += gridDim.x) work(task, tile * TILE, (u32)min(TILE, task.bytes() - tile * TILE), misalignment);
      tile -= tiles;
    }
  }
};

// Data passes once, and another process may have written it since an earlier kernel read it.
template <class T>
__device__ __forceinline__ T load(const u8 *at) { return __ldcg((const T *)at); }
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
