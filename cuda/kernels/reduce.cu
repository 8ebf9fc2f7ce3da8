// The reduce family. Like package reduce it folds the inputs from first to last and rounds once, and it gives the same bits.

#include "floats.cuh"

enum Op { SUM = 1, PROD, MIN, MAX, AVG, SCALED_SUM, AND, OR, XOR };  // reduce.Op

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

// fold takes N more elements, of input number i, into the results so far.
template <class W, u32 N>
__device__ __forceinline__ void fold(Job job, u32 i, W (&results)[N], W (&more)[N]) {
  auto each = [&](auto combine) {
#pragma unroll
    for (u32 k = 0; k < N; k++) results[k] = combine(results[k], more[k]);
  };
  const u32 op = job.op();
  if (op == SCALED_SUM) {
    const W weight = FLOATING<W> ? (W)__longlong_as_double(job.weight(i)) : (W)job.weight(i);
#pragma unroll
    for (u32 k = 0; k < N; k++) more[k] = wrapping(weight) * wrapping(more[k]);
  }
  if (i == 0) return each([](W, W b) { return b; });
  if (op == PROD) return each([](W a, W b) { return wrapping(a) * wrapping(b); });
  if (op == MIN) return each([](W a, W b) { return least(a, b); });
  if (op == MAX) return each([](W a, W b) { return greatest(a, b); });
  if constexpr (!FLOATING<W>) {
    if (op == AND) return each([](W a, W b) { return a & b; });
    if (op == OR) return each([](W a, W b) { return a | b; });
    if (op == XOR) return each([](W a, W b) { return a ^ b; });
  }
  each([](W a, W b) { return wrapping(a) + wrapping(b); });
}

template <class T>
__device__ __forceinline__ typename T::Wide element(Task task, u32 input, u64 at) {
  return T::widen(load_any<typename T::Bits>(task.input(input) + at));
}

// careful_mean is for integers, whose sum may need 128 bits, and for floats whose sum is not finite.
template <class T>
__device__ __noinline__ typename T::Wide careful_mean(Task task, u64 at) {
  typedef typename T::Wide W;
  const u32 n = task.inputs();
  if constexpr (FLOATING<W>) {
    constexpr W HEADROOM = 1 << 20;
    W scaled = 0, bound = 0;
    for (u32 i = 0; i < n; i++) {
      const W x = element<T>(task, i, at);
      scaled += 1 / HEADROOM * x;
      bound = greatest(bound, fabs(x));
    }
    return greatest(-bound, least(bound, scaled / n * HEADROOM));
  } else {
    // The sums of the upper and of the lower halves do not overflow, and divide as two digits.
    i64 upper = 0;
    u64 lower = 0;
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

// conclude turns the folded value of the element at an offset into its result.
template <class T>
__device__ __forceinline__ typename T::Bits conclude(Job job, Task task, u64 at, typename T::Wide folded) {
  if (job.op() == AVG) {
    const bool plain = FLOATING<typename T::Wide> && folded - folded == 0;
    folded = plain ? folded / task.inputs() : careful_mean<T>(task, at);
  }
  return T::round(folded);
}

// ROWS is how many vectors a thread holds at once: as many as fit in its registers.
template <class T> constexpr u32 ROWS = sizeof(typename T::Bits) < 4 ? sizeof(typename T::Bits) : 4;
constexpr u32 ROW = THREADS * sizeof(uint4);

// whole_tile reduces an aligned tile. It reports false, and stores nothing, if an average needs more care.
template <class T>
__device__ __forceinline__ bool whole_tile(Job job, Task task, u64 start) {
  typedef typename T::Bits Bits;
  typedef typename T::Wide W;
  constexpr u32 N = ROWS<T> * sizeof(uint4) / sizeof(Bits);
  union { uint4 vectors[ROWS<T>]; Bits bits[N]; } held;
  W results[N], more[N];
  start += threadIdx.x * sizeof(uint4);
#pragma unroll 1
  for (u32 i = 0; i < task.inputs(); i++) {
#pragma unroll
    for (u32 row = 0; row < ROWS<T>; row++) held.vectors[row] = load<uint4>(task.input(i) + start + row * ROW);
#pragma unroll
    for (u32 k = 0; k < N; k++) more[k] = T::widen(held.bits[k]);
    fold(job, i, results, more);
  }
  if constexpr (FLOATING<W>) {
    if (job.op() == AVG) {
      bool finite = true;
#pragma unroll
      for (u32 k = 0; k < N; k++) finite &= results[k] - results[k] == 0, results[k] /= task.inputs();
      if (!__syncthreads_and(finite)) return false;
    }
  }
#pragma unroll
  for (u32 k = 0; k < N; k++) held.bits[k] = T::round(results[k]);
#pragma unroll 1
  for (u32 i = 0; i < task.outputs(); i++) {
#pragma unroll
    for (u32 row = 0; row < ROWS<T>; row++) store(task.output(i) + start + row * ROW, held.vectors[row]);
  }
  return true;
}

template <class T>
__device__ __forceinline__ void reduce(const Launch &launch) {
  typedef typename T::Bits Bits;
  typedef typename T::Wide W;
  const Job job{enter(launch)};
  job.each_tile<ROWS<T> * ROW>([&](Task task, u64 start, u32 bytes, u32 misalignment) {
    const bool whole = misalignment == 0 && bytes == ROWS<T> * ROW && (FLOATING<W> || job.op() != AVG);
    if (whole && whole_tile<T>(job, task, start)) return;
#pragma unroll 1
    for (u64 at = start + threadIdx.x * sizeof(Bits); at < start + bytes; at += THREADS * sizeof(Bits)) {
      W result[1] = {}, more[1];
#pragma unroll 1
      for (u32 i = 0; i < task.inputs(); i++) more[0] = element<T>(task, i, at), fold(job, i, result, more);
      const Bits bits = conclude<T>(job, task, at, result[0]);
#pragma unroll 1
      for (u32 i = 0; i < task.outputs(); i++) store_any(task.output(i) + at, bits);
    }
  });
  finish(launch);
}

KERNEL(reduce_int8) { reduce<Integer<u8, signed char, int>>(launch); }
KERNEL(reduce_uint8) { reduce<Integer<u8, u8, u32>>(launch); }
KERNEL(reduce_int16) { reduce<Integer<u16, short, int>>(launch); }
KERNEL(reduce_uint16) { reduce<Integer<u16, u16, u32>>(launch); }
KERNEL(reduce_int32) { reduce<Integer<u32, int, int>>(launch); }
KERNEL(reduce_uint32) { reduce<Integer<u32, u32, u32>>(launch); }
KERNEL(reduce_int64) { reduce<Integer<u64, i64, i64>>(launch); }
KERNEL(reduce_uint64) { reduce<Integer<u64, u64, u64>>(launch); }
KERNEL(reduce_float32) { reduce<Float32>(launch); }
KERNEL(reduce_float64) { reduce<Float64>(launch); }
KERNEL(reduce_float16) { reduce<Float16>(launch); }
KERNEL(reduce_bfloat16) { reduce<BFloat16>(launch); }
KERNEL(reduce_float8e4m3) { reduce<Float8E4M3>(launch); }
KERNEL(reduce_float8e5m2) { reduce<Float8E5M2>(launch); }
