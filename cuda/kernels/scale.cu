// The scale and convert family: multiplies floats of one type by a factor, and stores them as another.

#include "floats.cuh"

// with_type calls work with the float type that an elem.Type stands for.
template <class Work>
__device__ __forceinline__ void with_type(u32 type, Work work) {
  switch (type) {
    case FLOAT32: return work(Float32());
    case FLOAT64: return work(Float64());
    case FLOAT16: return work(Float16());
    case BFLOAT16: return work(BFloat16());
    case FLOAT8E4M3: return work(Float8E4M3());
    case FLOAT8E5M2: return work(Float8E5M2());
  }
}

// The arguments are the destination, the source, the count, the factor, and both types.
KERNEL(scale) {
  const double factor = __longlong_as_double(launch.args[3]);
  for (u64 i = (u64)blockIdx.x * THREADS + threadIdx.x; i < launch.args[2]; i += (u64)gridDim.x * THREADS) {
    double x = 0;
    with_type(launch.args[4] & 0xff, [&](auto from) {
      typedef typename decltype(from)::Bits Bits;
      x = from.widen(load_any<Bits>((const u8 *)launch.args[1] + i * sizeof(Bits))) * factor;
    });
    with_type(launch.args[4] >> 8, [&](auto to) {
      typedef typename decltype(to)::Bits Bits;
      store_any<Bits>((u8 *)launch.args[0] + i * sizeof(Bits), to.round(x));
    });
  }
  finish(launch);
}
