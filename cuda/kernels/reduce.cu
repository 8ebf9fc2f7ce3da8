// The reduce family: a task kernel for each element type, and one for quantised reductions.
// Like package reduce, the former fold the inputs from first to last and round once, and give the same bits. A sum of no inputs is zeros.

#include "floats.cuh"
#include "quantize.cuh"
#include "tasks.cuh"

// Integers are held in at least 32 bits, with their sign. What wraps is cut off at the end.
template <class B, class Signed, class W>
struct Integer {
  typedef B Bits;
  typedef W Wide;
  static __device__ W widen(B bits) { return (Signed)bits; }
  static __device__ B round(W x) { return x; }
};

template <class W> constexpr bool FLOATING = false;
template <> constexpr bool FLOATING<float> = true;
template <> constexpr bool FLOATING<double> = true;

// A NaN wins, and -0 is below +0.
template <class W>
__device__ __forceinline__ W least(W a, W b) {
  if constexpr (FLOATING<W>) return a != a ? a : b != b ? b : fmin(a, b);
  return a < b ? a : b;
}
template <class W>
__device__ __forceinline__ W greatest(W a, W b) {
  if constexpr (FLOATING<W>) return a != a ? a : b != b ? b : fmax(a, b);
  return a > b ? a : b;
}

// wrapping gives an integer a type in which overflow is defined.
template <class W>
__device__ __forceinline__ auto wrapping(W x) {
  if constexpr (FLOATING<W>) return x;
  else if constexpr (sizeof(W) == 4) return (u32)x;
  else return (u64)x;
}

// weight_of returns an input's weight. That of an Avg, or of integers, is stored as an integer.
template <class W>
__device__ __forceinline__ W weight_of(Task task, u32 input) {
  const u64 word = task.weight(input);
  return FLOATING<W> && task.op() == SCALED_SUM ? (W)__longlong_as_double(word) : (W)word;
}

// fold takes N more elements, of input number i, into the results so far. ADDS says that the reduction is known to be a sum.
template <bool ADDS, class W, u32 N>
__device__ __forceinline__ void fold(Task task, u32 i, W (&results)[N], W (&more)[N]) {
  auto each = [&](auto combine) {
#pragma unroll
    for (u32 k = 0; k < N; k++) results[k] = combine(results[k], more[k]);
  };
  const u32 op = task.op();
  if (task.weighted()) {
    const W weight = weight_of<W>(task, i);
#pragma unroll
    for (u32 k = 0; k < N; k++) more[k] = wrapping(weight) * wrapping(more[k]);
  }
  if (i == 0) return each([](W, W b) { return b; });
  if constexpr (!ADDS) {
    if (op == PROD) return each([](W a, W b) { return wrapping(a) * wrapping(b); });
    if (op == MIN) return each([](W a, W b) { return least(a, b); });
    if (op == MAX) return each([](W a, W b) { return greatest(a, b); });
  }
  if constexpr (!FLOATING<W>) {
    if (op == AND) return each([](W a, W b) { return a & b; });
    if (op == OR) return each([](W a, W b) { return a | b; });
    if (op == XOR) return each([](W a, W b) { return a ^ b; });
  }
  each([](W a, W b) { return wrapping(a) + wrapping(b); });
}

// total_weight returns what an Avg divides by, which is the number of ranks that its inputs stand for.
__device__ __forceinline__ u32 total_weight(Task task) {
  u32 total = 0;
#pragma unroll 1
  for (u32 i = 0; i < task.inputs(); i++) total += task.weight(i);
  return total;
}

template <class T>
__device__ __forceinline__ typename T::Wide element(Task task, u32 input, u64 at) {
  return T::widen(load_any<typename T::Bits>(task.input(input) + at));
}

// careful_mean is for integers, whose sum may need 128 bits, and for floats whose sum is not finite.
template <class T>
__device__ __forceinline__ typename T::Wide careful_mean(Task task, u64 at) {
  typedef typename T::Wide W;
  const u32 n = task.inputs();
  if constexpr (FLOATING<W>) {
    constexpr W HEADROOM = 1 << 20;
    W scaled = 0, bound = 0;
#pragma unroll 1
    for (u32 i = 0; i < n; i++) {
      const W x = element<T>(task, i, at);
      scaled += weight_of<W>(task, i) / HEADROOM * x;
      bound = greatest(bound, fabs(x));
    }
    return greatest(-bound, least(bound, scaled / total_weight(task) * HEADROOM));
  } else {
    // The sums of the upper and of the lower halves do not overflow, and divide as two digits.
    i64 upper = 0;
    u64 lower = 0;
#pragma unroll 1
    for (u32 i = 0; i < n; i++) {
      const W x = element<T>(task, i, at);
      upper += (W)-1 < (W)1 ? (i64)x >> 32 : (i64)((u64)x >> 32);
      lower += (u32)x;
    }
    upper += lower >> 32, lower = (u32)lower;
    const bool negative = upper < 0;
    if (negative) upper = -upper - (lower != 0), lower = (u32)-lower;
    const u64 mean = ((u64)upper / n << 32) + (((u64)upper % n << 32) + lower) / n;
    return negative ? -mean : mean;
  }
}

// reduce_elements reduces the elements from start up to end, one by one. It needs no alignment.
template <class T>
__device__ __forceinline__ void reduce_elements(Task task, u64 start, u64 end) {
  typedef typename T::Wide W;
#pragma unroll 1
  for (u64 at = start; at < end; at += sizeof(typename T::Bits)) {
    W result[1] = {}, more[1];
#pragma unroll 1
    for (u32 i = 0; i < task.inputs(); i++) more[0] = element<T>(task, i, at), fold<false>(task, i, result, more);
    if (task.op() == AVG) {
      const bool plain = FLOATING<W> && result[0] - result[0] == 0;
      result[0] = plain ? result[0] / total_weight(task) : careful_mean<T>(task, at);
    }
    const typename T::Bits bits = T::round(result[0]);
#pragma unroll 1
    for (u32 i = 0; i < task.outputs(); i++) store_any(task.output(i) + at, bits);
  }
}

// reduce_vectors reduces this thread's vector in each of ROWS rows. It loads GROUP inputs at a time, since it is the
// number of loads in flight that hides the latency of memory and of links. It reports false, and stores nothing,
// if an average needs more care.
template <class T, u32 ROWS, u32 GROUP, bool ADDS>
__device__ __forceinline__ bool reduce_vectors(Task task, u64 at) {
  typedef typename T::Bits Bits;
  typedef typename T::Wide W;
  constexpr u32 N = ROWS * sizeof(uint4) / sizeof(Bits);
  union Held { uint4 vectors[ROWS]; Bits bits[N]; };
  W results[N] = {};
#pragma unroll 1
  for (u32 first = 0; first < task.inputs(); first += GROUP) {
    Held held[GROUP] = {};
#pragma unroll
    for (u32 g = 0; g < GROUP; g++) {
#pragma unroll
      for (u32 row = 0; row < ROWS; row++)
        if (first + g < task.inputs()) held[g].vectors[row] = load<uint4>(task.input(first + g) + at + row * ROW);
    }
#pragma unroll
    for (u32 g = 0; g < GROUP; g++) {
      if (first + g >= task.inputs()) break;
      W more[N];
#pragma unroll
      for (u32 k = 0; k < N; k++) more[k] = T::widen(held[g].bits[k]);
      fold<ADDS>(task, first + g, results, more);
    }
  }
  if constexpr (FLOATING<W>) {
    if (task.op() == AVG) {
      const W divisor = total_weight(task);
      bool finite = true;
#pragma unroll
      for (u32 k = 0; k < N; k++) finite &= results[k] - results[k] == 0, results[k] /= divisor;
      if (!finite) return false;
    }
  }
  Held rounded;
#pragma unroll
  for (u32 k = 0; k < N; k++) rounded.bits[k] = T::round(results[k]);
#pragma unroll 1
  for (u32 i = 0; i < task.outputs(); i++) {
#pragma unroll
    for (u32 row = 0; row < ROWS; row++) store(task.output(i) + at + row * ROW, rounded.vectors[row]);
  }
  return true;
}

template <class T>
struct Reducer {
  typedef typename T::Bits Bits;
  // Sums of the floats that models are trained in have two faster forms, each of which keeps eight loads in flight.
  // Every other reduction keeps two, which saves code.
  static constexpr bool COMMON = FLOATING<typename T::Wide> && (sizeof(Bits) == 2 || sizeof(Bits) == 4);

  static __device__ __forceinline__ void reduce_tile(Task task, u64 start, u32 bytes, u32 misalignment) {
    const bool adds = COMMON && (task.op() == SUM || task.weighted());
    const bool vectors = misalignment == 0 && (FLOATING<typename T::Wide> || task.op() != AVG);
    if constexpr (COMMON) {
      const bool whole = adds && vectors && task.inputs() <= 2 && bytes == REDUCE_ROWS * ROW;
      if (whole && reduce_vectors<T, REDUCE_ROWS, 2, true>(task, start + threadIdx.x * sizeof(uint4))) return;
    }
    const u32 width = vectors ? sizeof(uint4) : sizeof(Bits);  // of a thread's share of a row
#pragma unroll 1
    for (u32 at = threadIdx.x * width; at < bytes; at += THREADS * width) {
      bool done = false;
      if (vectors && at + width <= bytes) {
        done = adds ? reduce_vectors<T, 1, COMMON ? 8 : 1, true>(task, start + at) : reduce_vectors<T, 1, 2, false>(task, start + at);
      }
      if (!done) reduce_elements<T>(task, start + at, start + min(at + width, bytes));
    }
  }
};

TASK_KERNEL(reduce_int8, Reducer<Integer<u8, signed char, int>>)
TASK_KERNEL(reduce_uint8, Reducer<Integer<u8, u8, u32>>)
TASK_KERNEL(reduce_int16, Reducer<Integer<u16, short, int>>)
TASK_KERNEL(reduce_uint16, Reducer<Integer<u16, u16, u32>>)
TASK_KERNEL(reduce_int32, Reducer<Integer<u32, int, int>>)
TASK_KERNEL(reduce_uint32, Reducer<Integer<u32, u32, u32>>)
TASK_KERNEL(reduce_int64, Reducer<Integer<u64, i64, i64>>)
TASK_KERNEL(reduce_uint64, Reducer<Integer<u64, u64, u64>>)
TASK_KERNEL(reduce_float32, Reducer<Float32>)
TASK_KERNEL(reduce_float64, Reducer<Float64>)
TASK_KERNEL(reduce_float16, Reducer<Float16>)
TASK_KERNEL(reduce_bfloat16, Reducer<BFloat16>)
TASK_KERNEL(reduce_float8e4m3, Reducer<Float8E4M3>)
TASK_KERNEL(reduce_float8e5m2, Reducer<Float8E5M2>)
TASK_KERNEL(quantize, Quantizer)
