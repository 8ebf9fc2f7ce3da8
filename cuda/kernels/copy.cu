// The copy family: the task kernel for jobs in which nothing is reduced.

#include "tasks.cuh"

struct NoReducer {
  static __device__ void reduce_tile(Task, u64, u32, u32) {}
};

TASK_KERNEL(copy, NoReducer)
