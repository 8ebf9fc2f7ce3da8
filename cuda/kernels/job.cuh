// Jobs, and how the thread blocks of a kernel share one. internal/gpu/job.go describes the format, and writes it.

#pragma once

#include "move.cuh"

constexpr u32 WARP = 32;

// A thread block takes one tile of a task at a time. In a long task, a tile is what its threads have in flight at once.
// In a short one it is a row, which spreads the task over more thread blocks.
constexpr u32 ROW = THREADS * sizeof(uint4);  // gpu.Row; each thread takes one vector of it
constexpr u32 COPY_ROWS = 8, REDUCE_ROWS = 4;

enum Op { COPY, SUM, PROD, MIN, MAX, AVG, SCALED_SUM, AND, OR, XOR };  // reduce.Op

// Task is a part of a job: it combines some inputs, or copies one, to some outputs.
struct Task {
  const u64 *words;
  u64 form;  // words[2], which is read often

  __device__ explicit Task(const u64 *at) : words(at), form(at[2]) {}
  __device__ u64 bytes() const { return min(words[0], words[1]); }
  __device__ u32 inputs() const { return (u16)form; }
  __device__ u32 outputs() const { return (u16)(form >> 16); }
  __device__ u32 type() const { return (u8)(form >> 32); }
  __device__ u32 op() const { return (u8)(form >> 40); }
  __device__ bool weighted() const { return op() == AVG || op() == SCALED_SUM; }
  __device__ const u8 *input(u32 i) const { return (const u8 *)words[3 + i]; }
  __device__ u8 *output(u32 i) const { return (u8 *)words[3 + inputs() + i]; }
  __device__ u64 weight(u32 i) const { return words[3 + inputs() + outputs() + i]; }
  __device__ const u64 *end() const { return words + 3 + inputs() + outputs() + (weighted() ? inputs() : 0); }

  // misalignment has the low bits that any of its addresses has.
  __device__ u32 misalignment() const {
    u32 bits = 0;
#pragma unroll 1
    for (u32 i = 0; i < inputs() + outputs(); i++) bits |= words[3 + i];
    return bits % 16;
  }
};

// copy_tile copies a tile of a task, unless it is in place.
__device__ __forceinline__ void copy_tile(Task task, u64 start, u32 bytes, u32 misalignment) {
  const u32 in_place = task.output(0) == task.input(0);
  if (task.outputs() == in_place) return;
  move<COPY_ROWS>(task.input(0) + start, bytes, misalignment, task.outputs() - in_place,
                  [&](u32 i) { return task.output(i + in_place) + start; });
}

// Dealer says which tile a thread block takes next. Each starts with the tile of its own number.
//
// Thread blocks that take tiles in turn drift apart, which costs a long job 5% of the memory's speed.
// So where that speed is the limit, they take them as they come, by a counter.
struct Dealer {
  u32 blocks;
  u32 *counter;  // of the tiles that have been claimed, or null if they are dealt in turn

  // claim is called before a tile, which hides the time that the counter takes.
  __device__ __forceinline__ u32 claim() const { return counter && threadIdx.x == 0 ? atomicAdd(counter, 1) : 0; }

  // after returns the tile that follows. All the threads of the block call it.
  __device__ __forceinline__ u32 after(u32 tile, u32 claim) const {
    if (!counter) return tile + blocks;
    __shared__ u32 claimed;
    __syncthreads();
    if (threadIdx.x == 0) claimed = claim;
    __syncthreads();
    return blocks + claimed;
  }
};

// Job is a header, the tasks, and the addresses of the flags that are raised when all tasks are done.
struct Job {
  static constexpr u32 HEADER = 3;
  const u64 *words;

  __device__ u32 length() const { return words[0]; }
  __device__ u32 flags() const { return words[1]; }
  __device__ bool is_last() const { return words[1] >> 32 & 1; }
  __device__ bool within_gpu() const { return words[1] >> 33 & 1; }
  __device__ u64 flag_value() const { return words[2]; }
  __device__ volatile u64 *flag(u32 i) const { return (volatile u64 *)words[length() - flags() + i]; }

  // run does this thread block's share of the tiles of all tasks.
  template <class Reducer>
  __device__ __forceinline__ void run(Dealer dealer) const {
    u32 tile = blockIdx.x, first = 0;  // both count from the start of the job; first is the task's first tile
#pragma unroll 1
    for (const u64 *at = words + HEADER; at < words + length() - flags(); at = Task(at).end()) {
      const Task task(at);
      const u64 bytes = task.bytes();
      if (bytes == 0) continue;
      const u32 rows = (bytes + ROW - 1) / ROW;
      const u32 rows_per_tile = rows <= 2 * dealer.blocks ? 1 : task.op() == COPY ? COPY_ROWS : REDUCE_ROWS;
      const u32 tiles = (rows + rows_per_tile - 1) >> (__ffs(rows_per_tile) - 1), misalignment = task.misalignment();
#pragma unroll 1
      while (tile - first < tiles) {
        const u32 claim = dealer.claim();
        const u64 start = (u64)(tile - first) * rows_per_tile * ROW;
        const u32 size = min((u64)rows_per_tile * ROW, bytes - start);
        if (task.op() == COPY) {
          copy_tile(task, start, size, misalignment);
        } else {
          Reducer::reduce_tile(task, start, size, misalignment);
        }
        tile = dealer.after(tile, claim);
      }
      first += tiles;
    }
  }
};
