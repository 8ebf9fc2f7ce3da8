// In lockstep, a task kernel runs all the ticks of a collective within one host, and needs nothing from the CPU.
// internal/gpu/lockstep.go describes the protocol, and has the host's side.

#pragma once

#include "job.cuh"

constexpr u32 LOCKSTEP_WORDS = 192;        // gpu.LockstepWords
constexpr u32 REPLAY_LOG_LENGTH = 4096;    // gpu.ReplayLogLength
constexpr u32 GAVE_UP = 1u << 31;          // set in Header::finished for good
enum State { WORKING, FAILED, RELEASED };  // gpu.State

// Header is the start of a window.
struct Header {
  u32 finished;            // the thread blocks that have finished the tick
  u32 logged;              // the replays that have been entered in the log
  volatile u32 signature;  // of the running collective
  u32 unused[29];
  u64 flags[WARP];  // each rank's ticks in the lower half, and its signature in the upper
};

// Control has the layout of gpu.Control. It is in pinned host memory.
struct Control { u32 state, followed, host_collectives, unused; };

// Lockstep has the layout of gpu.Lockstep.
struct Lockstep {
  Header *header;
  const Control *control;
  volatile u64 *log;
  u64 src, dst, stride, slot_size;
  u32 rounds, ticks, ranks, self, signature, host_collectives, replay, unused;
  u64 job[LOCKSTEP_WORDS];  // a template
};

__device__ __forceinline__ Control read_control(const Lockstep &launch) {
  const uint4 words = __ldcv((const uint4 *)launch.control);
  return {words.x, words.y, words.z};
}

// resolve turns a word of a template into the word of a tick's job.
__device__ __forceinline__ u64 resolve(const Lockstep &launch, u64 word, u32 tick) {
  enum { LITERAL, IN_SRC, IN_DST, IN_SLOT, REMAINING };
  const u32 round = tick - (word >> 58 & 7);
  const u64 value = word << 6 >> 6, done = round * launch.stride;
  switch (word >> 61) {
    case IN_SRC: return launch.src + value + done;
    case IN_DST: return launch.dst + value + done;
    case IN_SLOT: return value + round % 2 * launch.slot_size;
    case REMAINING: return round < launch.rounds && done < value ? value - done : 0;
  }
  return word;
}

// read_flag gives each thread of a warp one rank's flag.
__device__ __forceinline__ u64 read_flag(const Lockstep &launch) {
  const u64 *flag = launch.header->flags + min(threadIdx.x, launch.ranks - 1);
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// await waits until every rank has finished that many ticks, or reports false if the communicator fails first. If it
// compares, a rank that is in a different call never arrives. A whole warp calls it, with the flags that it has just read.
__device__ __forceinline__ bool await(const Lockstep &launch, u64 flag, u32 ticks, bool compares) {
  constexpr u32 POLLS_PER_CHECK = 256;  // a check reads host memory, and so takes as long as several polls
  for (u32 polls = 1;; polls++) {
    const int lead = (u32)flag - ticks;
    const bool same = flag >> 32 == __shfl_sync(~0u, flag, launch.self) >> 32;
    if (__all_sync(~0u, lead > 0 || (lead == 0 && (same || !compares)))) return true;
    if (polls % POLLS_PER_CHECK == 0 && __any_sync(~0u, threadIdx.x == 0 && read_control(launch).state != WORKING)) return false;
    if (polls > 16 * POLLS_PER_CHECK) __nanosleep(500);
    flag = read_flag(launch);
  }
}

// announce enters a replay in the log, once that has room, and settles the signature.
// It reports false if the communicator has failed. One thread of the kernel calls it.
__device__ __forceinline__ bool announce(const Lockstep &launch, Control control) {
  Header *header = launch.header;
  if (launch.replay) {
    const u32 logged = __ldcv(&header->logged);
    while (control.state == WORKING && logged - control.followed >= REPLAY_LOG_LENGTH) control = read_control(launch);
    if (control.state != WORKING) return false;
    launch.log[logged % REPLAY_LOG_LENGTH] = (u64)launch.replay << 32 | (u32)__ldcv(header->flags + launch.self);
    header->logged = logged + 1;
  }
  header->signature = (launch.signature + 2 * (launch.replay ? control.host_collectives : launch.host_collectives)) | 1;
  return control.state == WORKING;
}

// give_up keeps this kernel and all later ones from raising a flag. The first thread block to call it holds the stream.
__device__ __forceinline__ void give_up(const Lockstep &launch) {
  if (threadIdx.x != 0 || atomicOr(&launch.header->finished, GAVE_UP) & GAVE_UP) return;
  while (read_control(launch).state != RELEASED) __nanosleep(20000);
}

// publish counts a thread block as finished with a tick. The last one raises this rank's flag in every window, and for
// the host. A whole warp calls it, after a barrier.
__device__ __forceinline__ void publish(const Lockstep &launch, u32 ticks, bool ends) {
  Header *header = launch.header;
  bool last = gridDim.x == 1;
  if (threadIdx.x == 0 && !last) {
    __threadfence();
    last = atomicAdd(&header->finished, 1) == gridDim.x - 1;
    if (last) atomicSub(&header->finished, gridDim.x);
  }
  if (!__shfl_sync(~0u, last, 0)) return;
  __threadfence_system();
  const Job job{launch.job};
  if (threadIdx.x < job.flags()) *job.flag(threadIdx.x) = (ends ? 0 : (u64)header->signature << 32) | ticks;
}

// Stepper takes a thread block through the ticks of a collective. Its first warp does the waiting.
struct Stepper {
  const Lockstep &launch;
  u32 tick, start;  // start is the number of ticks that this rank had finished before, and only the first warp knows it
  Control control;  // as the announcing thread has read it

  __device__ bool announces() const { return tick == 0 && blockIdx.x == 0 && threadIdx.x == THREADS - 1; }

  // begin returns the job of the next tick once all ranks are ready for it, or null if they never will be.
  __device__ __forceinline__ const u64 *begin(u64 *job) {
    if (announces()) control = read_control(launch);  // the answer comes during the first tick
    bool fails = false;
    if (threadIdx.x < WARP) {
      const u32 finished = tick == 0 ? __ldcv(&launch.header->finished) : 0;
      const u64 flag = read_flag(launch), own = __shfl_sync(~0u, flag, launch.self);
      if (tick == 0) start = own;
      const bool unfinished = tick == 0 && __any_sync(~0u, own >> 32 != 0 || finished & GAVE_UP);  // an earlier collective is
      fails = unfinished || !await(launch, flag, start + tick, tick > 0);
    } else if (const u32 i = threadIdx.x - WARP; i < Job{launch.job}.length()) {
      job[i] = resolve(launch, launch.job[i], tick);
    }
    return __syncthreads_or(fails) ? nullptr : job;
  }

  // end reports whether there is another tick.
  __device__ __forceinline__ bool end(Job job) {
    if (!job.words || __syncthreads_or(announces() && !announce(launch, control))) {
      give_up(launch);
      return false;
    }
    tick++;
    if (threadIdx.x < WARP) publish(launch, start + tick, tick == launch.ticks);
    return tick < launch.ticks;
  }
};
