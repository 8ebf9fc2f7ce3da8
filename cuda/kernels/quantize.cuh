// The tasks of a quantised reduction, which sum elements or runs of blocks, and write either. Package quant defines the format
// and the bits. One kernel serves all types and widths, and it is a kernel of its own so that the exact ones do not pay for it.
//
// A run may lie in host memory, where only wide and dense accesses are fast, and elements may have any alignment. So a thread
// block moves both through shared memory, in whatever units suit their addresses. There each thread takes half a block.

#pragma once

#include "floats.cuh"
#include "job.cuh"

constexpr u32 BLOCK = 32, HALF = BLOCK / 2;  // values; the first is quant.Block
constexpr u32 PASS = THREADS * HALF;         // the values that a thread block works on at once
constexpr u32 NOT_FINITE = 0x8000, LEAST_SCALE = 0x0080;

typedef float Values[HALF];

// QuantizingTask reads the top of a task's form, as internal/gpu/job.go describes it.
struct QuantizingTask : Task {
  __device__ u32 bits() const { return form >> 48 & 1 ? 4 : 8; }
  __device__ bool reads_runs() const { return form >> 49 & 1; }
  __device__ bool writes_run() const { return form >> 50 & 1; }
  __device__ float gain() const { return (u32)(form >> 52); }
  __device__ u32 element_size() const { return type() == FLOAT32 ? 4 : 2; }

  // with_type calls work with the type of the elements.
  template <class Work>
  __device__ __forceinline__ void with_type(Work work) const {
    if (type() == FLOAT32) return work(Float32());
    if (type() == FLOAT16) return work(Float16());
    work(BFloat16());
  }

  __device__ float largest_finite() const { return type() == FLOAT32 ? 0x1.fffffep127f : type() == FLOAT16 ? 65504.0f : 0x1.fep127f; }
};

// Half is a thread's half of a block, with the block's scale.
struct Half {
  int codes[HALF];
  u32 scale;

  __device__ float step() const { return __uint_as_float((scale & ~NOT_FINITE) << 16); }

  // encode quantises a block. The two threads that have its halves call it together.
  __device__ __forceinline__ void encode(const Values &values, u32 bits) {
    u32 largest = 0, mark = 0;
#pragma unroll
    for (u32 k = 0; k < HALF; k++) {
      const u32 magnitude = __float_as_uint(values[k]) & ~SIGN32;
      if (magnitude < INFINITY32) largest = max(largest, magnitude);
      else mark = NOT_FINITE;
    }
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    mark |= __shfl_xor_sync(~0u, mark, 1);

    const int largest_code = (1 << (bits - 1)) - 1, limit = mark ? largest_code - 1 : largest_code;
    const u32 rounded_up = (__float_as_uint(__uint_as_float(largest) / limit) + 0xffff) >> 16;
    const u32 largest_scale = __float_as_uint(bits == 8 ? 0x1.fffffep127f / 127 : 0x1.fffffep127f / 7) >> 16;
    scale = min(max(rounded_up, LEAST_SCALE), largest_scale) | mark;

    const float inverse = 1 / step();
#pragma unroll
    for (u32 k = 0; k < HALF; k++) codes[k] = min(max(__float2int_rn(values[k] * inverse), -limit), limit);
    if (!mark) return;
#pragma unroll
    for (u32 k = 0; k < HALF; k++) {
      const float x = values[k];
      if (x - x != 0) codes[k] = x > 0 ? largest_code : x < 0 ? -largest_code : -largest_code - 1;
    }
  }

  __device__ __forceinline__ void decode(Values &values, u32 bits) const {
#pragma unroll
    for (u32 k = 0; k < HALF; k++) values[k] = codes[k] * step();
    if (!(scale & NOT_FINITE)) return;
    const int largest_code = (1 << (bits - 1)) - 1;
#pragma unroll
    for (u32 k = 0; k < HALF; k++) {
      if (abs(codes[k]) == largest_code) values[k] = __uint_as_float(INFINITY32 | (codes[k] & SIGN32));
      if (codes[k] < -largest_code) values[k] = __uint_as_float(NAN32);
    }
  }
};

// Staged is the shared memory through which a pass moves elements, or codes and their scales.
struct Staged {
  uint4 vectors[PASS * sizeof(float) / sizeof(uint4)];
  u16 scales[PASS / BLOCK];
};

// Elements is a thread's elements, as they lie in memory.
template <class T>
union Elements {
  static constexpr u32 VECTORS = HALF * sizeof(typename T::Bits) / sizeof(uint4);
  uint4 vectors[VECTORS];
  typename T::Bits bits[HALF];
};

// Pass is up to PASS values of a task. All the threads of the thread block call its methods together.
struct Pass {
  QuantizingTask task;
  Staged &staged;
  u32 first, count;  // values

  __device__ u32 blocks() const { return (count + BLOCK - 1) / BLOCK; }
  __device__ u32 code_bytes() const { return BLOCK / 8 * task.bits(); }  // of one block

  // These are offsets in a run, whose scales follow the codes of all the task's blocks.
  __device__ u32 codes_at() const { return first / BLOCK * code_bytes(); }
  __device__ u32 scales_at() const {
    const u32 all_blocks = ((u32)task.bytes() / task.element_size() + BLOCK - 1) / BLOCK;
    return all_blocks * code_bytes() + first / BLOCK * sizeof(u16);
  }

  __device__ __forceinline__ void stage(const u8 *from, u32 bytes, u32 misalignment) const {
    move<4, Global, Shared>(from, bytes, misalignment, 1, [&](u32) { return (u8 *)staged.vectors; });
  }

  __device__ __forceinline__ void load_elements(Values &values, const u8 *start) const {
    __syncthreads();
    stage(start + first * task.element_size(), count * task.element_size(), (u64)start % 16);
    __syncthreads();
    task.with_type([&](auto type) {
      Elements<decltype(type)> own;
#pragma unroll
      for (u32 i = 0; i < own.VECTORS; i++) own.vectors[i] = staged.vectors[threadIdx.x * own.VECTORS + i];
#pragma unroll
      for (u32 k = 0; k < HALF; k++) values[k] = type.widen(own.bits[k]);
    });
  }

  // store_elements writes to all the outputs that are not runs.
  __device__ __forceinline__ void store_elements(const Values &values, u32 misalignment) const {
    __syncthreads();
    task.with_type([&](auto type) {
      Elements<decltype(type)> own;
#pragma unroll
      for (u32 k = 0; k < HALF; k++) own.bits[k] = type.round(values[k]);
#pragma unroll
      for (u32 i = 0; i < own.VECTORS; i++) staged.vectors[threadIdx.x * own.VECTORS + i] = own.vectors[i];
    });
    __syncthreads();
    const u32 runs = task.writes_run();
    move<4, Shared, Global>((const u8 *)staged.vectors, count * task.element_size(), misalignment, task.outputs() - runs,
                            [&](u32 i) { return task.output(runs + i) + first * task.element_size(); });
  }

  // With 8 bits, a half has a vector of codes to itself. With 4, the two share one, and the second has the high bits of each byte.
  __device__ u32 own_vector() const { return task.bits() == 8 ? threadIdx.x : threadIdx.x / 2; }
  __device__ u32 own_shift() const { return task.bits() == 8 ? 0 : threadIdx.x % 2 * 4; }

  // A run is aligned to a vector.
  __device__ __forceinline__ void load_run(Half &half, const u8 *run) const {
    const u16 scale = threadIdx.x < blocks() ? load<u16>(run + scales_at() + threadIdx.x * sizeof(u16)) : 0;  // in flight with the codes
    __syncthreads();
    stage(run + codes_at(), blocks() * code_bytes(), 0);
    if (threadIdx.x < PASS / BLOCK) staged.scales[threadIdx.x] = scale;
    __syncthreads();
    const uint4 vector = staged.vectors[own_vector()];
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w}, spare = 32 - task.bits();
#pragma unroll
    for (u32 k = 0; k < HALF; k++) half.codes[k] = (int)(words[k / 4] << (spare - own_shift() - k % 4 * 8)) >> spare;
    half.scale = staged.scales[threadIdx.x / 2];
  }

  __device__ __forceinline__ void store_run(const Half &half, u8 *run) const {
    u32 words[HALF / 4] = {};
#pragma unroll
    for (u32 k = 0; k < HALF; k++) words[k / 4] |= (half.codes[k] & ((1 << task.bits()) - 1)) << (own_shift() + k % 4 * 8);
    if (task.bits() == 4) {
#pragma unroll
      for (u32 &word : words) word |= __shfl_xor_sync(~0u, word, 1);
    }
    __syncthreads();
    if (own_shift() == 0) staged.vectors[own_vector()] = {words[0], words[1], words[2], words[3]};
    if (threadIdx.x % 2 == 0) staged.scales[threadIdx.x / 2] = half.scale;
    __syncthreads();
    move<4, Shared, Global>((const u8 *)staged.vectors, blocks() * code_bytes(), 0, 1, [&](u32) { return run + codes_at(); });
    if (threadIdx.x < blocks()) store(run + scales_at() + threadIdx.x * sizeof(u16), staged.scales[threadIdx.x]);
  }

  // sum_inputs adds the inputs to sum, from first to last.
  __device__ __forceinline__ void sum_inputs(Values &sum) const {
#pragma unroll 1
    for (u32 i = 0; i < task.inputs(); i++) {
      Values values;
      if (task.reads_runs()) {
        Half half;
        load_run(half, task.input(i));
        half.decode(values, task.bits());
      } else {
        load_elements(values, task.input(i));
      }
      const float weight = task.weighted() ? __longlong_as_double(task.weight(i)) : 1;
#pragma unroll
      for (u32 k = 0; k < HALF; k++) sum[k] += weight * values[k];
    }
#pragma unroll
    for (u32 k = 0; k < HALF; k++)
      if (threadIdx.x * HALF + k >= count) sum[k] = 0;  // the last block is padded with zeros
  }

  // keep_loss replaces a sum with the residual that its rounding leaves.
  __device__ __forceinline__ void keep_loss(Values &sum, const Half &half) const {
    Values earlier = {}, rounded;
    if (task.reads_runs()) load_elements(earlier, task.output(1));
    half.decode(rounded, task.bits());
#pragma unroll
    for (u32 k = 0; k < HALF; k++) {
      const float residual = earlier[k] + (sum[k] - rounded[k]) * task.gain();
      sum[k] = fabsf(residual) <= task.largest_finite() ? residual : 0;
    }
  }

  __device__ __forceinline__ void run(u32 misalignment) const {
    Values sum = {};
    sum_inputs(sum);
    if (task.writes_run()) {
      Half half;
      half.encode(sum, task.bits());
      store_run(half, task.output(0));
      if (task.outputs() == 1) return;
      keep_loss(sum, half);
    }
    store_elements(sum, misalignment);
  }
};

struct Quantizer {
  // A tile starts on a block, since a row is whole blocks. A task is no larger than a chunk, so 32 bits hold its size.
  static __device__ __forceinline__ void reduce_tile(Task plain, u64 start, u32 bytes, u32 misalignment) {
    __shared__ Staged staged;
    const QuantizingTask task{plain};
    const u32 end = ((u32)start + bytes) / task.element_size();
#pragma unroll 1
    for (u32 first = (u32)start / task.element_size(); first < end; first += PASS) {
      Pass{task, staged, first, min(PASS, end - first)}.run(misalignment);
    }
  }
};
