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
  volatile u32 signature;  // of the running replay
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
  u32 rounds, ticks, ranks, self, signature, host_collectives, replay, one_context;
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

// log_replay enters a replay in the log, which has room for it, and returns the number of entries so far.
// The host must see the entry before it sees the rank's flag rise.
__device__ __forceinline__ u32 log_replay(const Lockstep &launch) {
  Header *header = launch.header;
  const u32 logged = __ldcv(&header->logged), start = __ldcv(header->flags + launch.self);
  launch.log[logged % REPLAY_LOG_LENGTH] = (u64)launch.replay << 32 | start;
  header->logged = logged + 1;
  __threadfence_system();
  return logged + 1;
}

__device__ __forceinline__ u32 signature_after(const Lockstep &launch, u32 host_collectives) {
  return (launch.signature + 2 * host_collectives) | 1;
}

// admit reports whether the communicator still works. For a replay it first waits until the log has room for the
// next, and settles the signature. One thread of the kernel calls it, while the others run the first tick.
__device__ __forceinline__ bool admit(const Lockstep &launch, Control control) {
  if (launch.replay) {
    const u32 logged = log_replay(launch);
    while (control.state == WORKING && logged - control.followed >= REPLAY_LOG_LENGTH) control = read_control(launch);
    launch.header->signature = signature_after(launch, control.host_collectives);
  }
  return control.state == WORKING;
}

// give_up keeps this kernel and all later ones from raising a flag. The first thread block to call it holds the stream.
__device__ __forceinline__ void give_up(const Lockstep &launch) {
  if (threadIdx.x != 0 || atomicOr(&launch.header->finished, GAVE_UP) & GAVE_UP) return;
  while (read_control(launch).state != RELEASED) __nanosleep(20000);
}

// publish counts a thread block as finished with a tick. The last one raises this rank's flag in every window, and for
// the host. A whole warp calls it, after a barrier. The signature is 0 if only the header has it.
__device__ __forceinline__ void publish(const Lockstep &launch, u32 ticks, u32 signature, bool ends) {
  Header *header = launch.header;
  bool last = gridDim.x == 1;
  if (threadIdx.x == 0 && !last) {
    __threadfence();
    last = atomicAdd(&header->finished, 1) == gridDim.x - 1;
    if (last) atomicSub(&header->finished, gridDim.x);
  }
  if (!__shfl_sync(~0u, last, 0)) return;
  if (!ends && !launch.one_context) {  // no other GPU reads what the last tick has written
    __threadfence_system();
  } else if (gridDim.x == 1) {  // otherwise each thread block's writes had reached the whole GPU when it was counted
    __threadfence();
  }
  if (!ends && signature == 0) signature = header->signature;
  const Job job{launch.job};
  if (threadIdx.x < job.flags()) *job.flag(threadIdx.x) = (ends ? 0 : (u64)signature << 32) | ticks;
}

// Stepper takes a thread block through the ticks of a collective. Its first warp does the waiting.
struct Stepper {
  const Lockstep &launch;
  u32 tick;
  u32 start, signature;  // only the first warp knows these; start is the number of ticks that the rank had finished before
  bool refused;          // only the admitting thread knows this

  // begin returns the job of the next tick once all ranks are ready for it, or null if they never will be.
  __device__ __forceinline__ const u64 *begin(u64 *job) {
    const bool admits = tick == 0 && blockIdx.x == 0 && threadIdx.x == THREADS - 1;
    const Control control = admits ? read_control(launch) : Control{};  // the answer is not needed before the barrier
    bool fails = false;
    if (threadIdx.x < WARP) {
      const u32 finished = tick == 0 ? __ldcv(&launch.header->finished) : 0;
      const u64 flag = read_flag(launch), own = __shfl_sync(~0u, flag, launch.self);
      if (tick == 0) start = own, signature = launch.replay ? 0 : signature_after(launch, launch.host_collectives);
      const bool unfinished = tick == 0 && __any_sync(~0u, own >> 32 != 0 || finished & GAVE_UP);  // an earlier collective is
      fails = unfinished || !await(launch, flag, start + tick, tick > 0);
    } else if (const u32 i = threadIdx.x - WARP; i < Job{launch.job}.length()) {
      job[i] = resolve(launch, launch.job[i], tick);
    }
    if (__syncthreads_or(fails)) return nullptr;
    if (admits) refused = !admit(launch, control);
    return job;
  }

  // end reports whether there is another tick.
  __device__ __forceinline__ bool end(Job job) {
    if (!job.words || __syncthreads_or(refused)) {
      give_up(launch);
      return false;
    }
    tick++;
    if (threadIdx.x < WARP) publish(launch, start + tick, signature, tick == launch.ticks);
    return tick < launch.ticks;
  }
};
