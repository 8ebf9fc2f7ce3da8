// The float types: how each is stored, and widened for arithmetic. All give the bits that package elem does.

#pragma once

#include "launch.cuh"

enum FloatType { FLOAT32 = 9, FLOAT64, FLOAT16, BFLOAT16, FLOAT8E4M3, FLOAT8E5M2 };  // elem.Type

constexpr u32 NAN32 = 0x7fc00000, INFINITY32 = 0x7f800000, SIGN32 = 0x80000000;

struct Float32 {
  typedef u32 Bits;
  typedef float Wide;
  static __device__ float widen(u32 bits) { return __uint_as_float(bits); }
  static __device__ u32 round(float x) { return x == x ? __float_as_uint(x) : NAN32; }
};

struct Float64 {
  typedef u64 Bits;
  typedef double Wide;
  static __device__ double widen(u64 bits) { return __longlong_as_double(bits); }
  static __device__ u64 round(double x) { return x == x ? __double_as_longlong(x) : 0x7ff8000000000000; }
};

// The parameters are those of elem.Format.
template <class B, u32 MANTISSA, u32 BIAS, u32 LARGEST, u32 INFINITE, u32 OVERFLOWN, u32 NOT_A_NUMBER>
struct Narrow {
  typedef B Bits;
  typedef float Wide;
  static constexpr u32 SIGN = 1u << (8 * sizeof(B) - 1), DROPPED = 23 - MANTISSA;

  static __device__ float widen(u32 bits) {
    if (BIAS == 127) return __uint_as_float(bits << DROPPED);
    const u32 magnitude = bits & ~SIGN;
    u32 wide = __float_as_uint(__uint_as_float(magnitude << DROPPED) * __uint_as_float((254 - BIAS) << 23));
    if (magnitude > LARGEST) wide = magnitude == INFINITE ? INFINITY32 : NAN32;
    return __uint_as_float(bits & SIGN ? wide | SIGN32 : wide);
  }

  static __device__ B round(float x) {
    constexpr u32 SMALLEST_NORMAL = (128 - BIAS) << 23, ANCHOR = SMALLEST_NORMAL + (DROPPED << 23);
    const u32 wide = __float_as_uint(x) & ~SIGN32, rebiased = wide - ((127 - BIAS) << 23);
    u32 magnitude = (rebiased + (1u << (DROPPED - 1)) - 1 + (rebiased >> DROPPED & 1)) >> DROPPED;
    if (wide < SMALLEST_NORMAL) magnitude = __float_as_uint(__uint_as_float(wide) + __uint_as_float(ANCHOR)) - ANCHOR;
    if (magnitude > LARGEST) magnitude = OVERFLOWN;
    return wide > INFINITY32 ? NOT_A_NUMBER : __float_as_uint(x) & SIGN32 ? magnitude | SIGN : magnitude;
  }
};

typedef Narrow<u16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7e00> Float16;
typedef Narrow<u16, 7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fc0> BFloat16;
typedef Narrow<u8, 3, 7, 0x7e, 0, 0x7e, 0x7f> Float8E4M3;
typedef Narrow<u8, 2, 15, 0x7b, 0x7c, 0x7b, 0x7e> Float8E5M2;
