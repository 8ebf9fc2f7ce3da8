// A task kernel runs jobs, either as a worker of the host or in lockstep with the other GPUs.
// The two ways share one kernel, because each copy of the reductions adds seconds to the driver's first compilation.

#pragma once

#include "lockstep.cuh"
#include "worker.cuh"

// TaskLaunch has the layout of gpu.TaskLaunch. Only one of its parts is set.
struct TaskLaunch {
  Launch worker;
  Lockstep lockstep;
};

template <class Reducer>
__device__ __forceinline__ void run_tasks(const TaskLaunch &launch) {
  static_assert(LOCKSTEP_WORDS <= THREADS - WARP && LOCKSTEP_WORDS <= CACHED_WORDS, "a thread resolves one word");
  __shared__ u64 cache[CACHED_WORDS];
  const bool in_lockstep = launch.lockstep.header;
  Worker worker{launch.worker, launch.worker.value};
  Stepper stepper{launch.lockstep};
  for (bool more = true; more;) {
    const Job job{in_lockstep ? stepper.begin(cache) : worker.begin(cache)};
    // NVRTC 12.0 would leave the counter undefined here if it were left out.
    if (job.words) job.run<Reducer>(in_lockstep ? Dealer{gridDim.x, nullptr} : worker.dealer(job));
    more = in_lockstep ? stepper.end(job) : worker.end(job);
  }
}

// Two thread blocks fill a multiprocessor, since many loads in flight take many registers.
#define TASK_KERNEL(name, ...)                                                                                   \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __grid_constant__ TaskLaunch launch) { \
    run_tasks<__VA_ARGS__>(launch);                                                                              \
  }
