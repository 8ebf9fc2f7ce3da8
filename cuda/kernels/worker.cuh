// As a worker, a task kernel runs the jobs that the host posts in pinned memory. internal/gpu/worker.go has the host's side.
//
// Its launch has the number of its first job as the event value, and these arguments: the address of its job cache, the
// address of the gate, and whether it stays for the later jobs. It stores a job's number when the job is done.

#pragma once

#include "job.cuh"

constexpr u32 STOPPED = 1 << 29;  // from this value on, the gate says that no more jobs will come
constexpr u32 LINK_BLOCKS = 64;   // gpu.LinkBlocks; only this many thread blocks stay for later jobs
constexpr u32 CACHED_WORDS = 512;

// An order is a job's number times 4, plus one of these. The first thread block gives it to the others.
enum Verdict { RUN = 1, SKIP, STOP };

// fetch is how the first thread block gets a job. Reads of one line of host memory are served in turn, at a microsecond
// each, so it alone reads the job, and copies it to the job cache for the others. Its reads of the gate, the abort flag
// and the start of the job are all in flight at once.
__device__ __forceinline__ u32 fetch(const Launch &launch, u32 number, u64 *cache) {
  constexpr u32 START = WARP;  // words; a job for two ranks is no longer
  const volatile u64 *gate = (const volatile u64 *)launch.args[1];
  u64 *job_cache = (u64 *)launch.args[0];
  if (number != launch.value) {  // the stream has waited for the first job
    u64 now = 0;
    if (threadIdx.x == 0) {
      while (launches[launch.slot].order != 0) continue;
      while ((now = *gate) < number) continue;
      if (now < STOPPED) __threadfence_system();
    }
    if (__syncthreads_or(now >= STOPPED)) return STOP;
  }
  const u32 i = threadIdx.x - 2 * WARP;
  if (i < START) job_cache[i] = cache[i] = __ldcv(launch.job + i);
  const bool stopped = threadIdx.x == 0 && number == launch.value && *gate >= STOPPED;
  const bool aborted = threadIdx.x == WARP && launch.abort_flag && *launch.abort_flag;
  if (__syncthreads_or(stopped)) return STOP;
#pragma unroll 1
  for (u32 i = START + threadIdx.x; i < Job{cache}.length(); i += THREADS) {
    const u64 word = __ldcv(launch.job + i);
    job_cache[i] = word;
    if (i < CACHED_WORDS) cache[i] = word;
  }
  return __syncthreads_or(aborted) ? SKIP : RUN;
}

// follow is how the other thread blocks get a job.
__device__ __forceinline__ u32 follow(const Launch &launch, u32 number, u64 *cache) {
  __shared__ u32 order;
  const u64 *job_cache = (const u64 *)launch.args[0];
  if (threadIdx.x == 0) {
    while ((order = launches[launch.slot].order) / 4 != number) __nanosleep(100);
    __threadfence();
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < CACHED_WORDS; i += THREADS) cache[i] = __ldcg(job_cache + i);
  __syncthreads();
  return order % 4;
}

// Worker takes a thread block through the jobs of a launch.
struct Worker {
  const Launch &launch;
  u32 number, verdict;

  __device__ u32 blocks() const { return number == launch.value ? gridDim.x : min(gridDim.x, LINK_BLOCKS); }

  __device__ Dealer dealer(Job job) const {
    return {blocks(), job.within_gpu() && blocks() > 1 ? &launches[launch.slot].claimed : nullptr};
  }

  // begin returns the next job, or null if it is not to be run.
  __device__ __forceinline__ const u64 *begin(u64 *cache) {
    verdict = blockIdx.x == 0 ? fetch(launch, number, cache) : follow(launch, number, cache);
    if (blockIdx.x == 0 && threadIdx.x == 0 && blocks() > 1) {
      __threadfence();
      launches[launch.slot].order = 4 * number + verdict;
    }
    return verdict != RUN ? nullptr : Job{cache}.length() > CACHED_WORDS ? (const u64 *)launch.args[0] : cache;
  }

  // end reports whether the thread block stays for another job.
  __device__ __forceinline__ bool end(Job job) {
    const bool ran = verdict == RUN, stays = launch.args[2] && verdict != STOP && !(ran && job.is_last());
    __syncthreads();
    if (threadIdx.x == 0 && is_last(launch, blocks(), !ran || job.within_gpu())) {
      if (ran && job.flags() > 0) {
        for (u32 i = 0; i < job.flags(); i++) *job.flag(i) = job.flag_value();
        if (!job.within_gpu()) __threadfence_system();  // the host takes the job's end to mean that the flags have been raised
      }
      if (blocks() > 1) {
        launches[launch.slot].claimed = 0;
        __threadfence();  // the next job may begin once the order is 0
      }
      launches[launch.slot].order = 0;
      if (launch.abort_flag) ((volatile u8 *)(launch.abort_flag + 1))[launch.slot] = 0;  // the host has set this running byte
      if (verdict != STOP) *launch.event = number;
    }
    number++;
    if (!stays || blockIdx.x >= blocks()) return false;
    __syncthreads();
    return true;
  }
};
