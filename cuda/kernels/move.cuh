// Copying by one block.

#pragma once

#include "launch.cuh"

// These are the memories between which a block copies.
struct Global {
  template <class T> static __device__ __forceinline__ T read(const u8 *at) { return load<T>(at); }
  template <class T> static __device__ __forceinline__ void write(u8 *at, T value) { store(at, value); }
};
struct Shared {
  template <class T> static __device__ __forceinline__ T read(const u8 *at) { return *(const T *)at; }
  template <class T> static __device__ __forceinline__ void write(u8 *at, T value) { *(T *)at = value; }
};

// move_as copies the whole Ts in some bytes, to output(0) up to output(outputs - 1), and returns how many bytes that was.
// Each thread has IN_FLIGHT loads in flight.
template <class T, u32 IN_FLIGHT, class From, class To, class Output>
__device__ __forceinline__ u32 move_as(const u8 *from, u32 bytes, u32 outputs, Output output) {
  bytes -= bytes % sizeof(T);
  constexpr u32 ROW = THREADS * sizeof(T);
#pragma unroll 1
  for (u32 at = threadIdx.x * sizeof(T); at < bytes; at += IN_FLIGHT * ROW) {
    T held[IN_FLIGHT] = {};
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++)
      if (at + k * ROW < bytes) held[k] = From::template read<T>(from + at + k * ROW);
#pragma unroll 1
    for (u32 i = 0; i < outputs; i++) {
      u8 *to = output(i) + at;
#pragma unroll
      for (u32 k = 0; k < IN_FLIGHT; k++)
        if (at + k * ROW < bytes) To::write(to + k * ROW, held[k]);
    }
  }
  return bytes;
}

// move copies in the widest units that the addresses allow.
template <u32 VECTORS_IN_FLIGHT = 4, class From = Global, class To = Global, class Output>
__device__ __forceinline__ void move(const u8 *from, u32 bytes, u32 misalignment, u32 outputs, Output output) {
  u32 done = 0;
  if (misalignment == 0) {
    done = move_as<uint4, VECTORS_IN_FLIGHT, From, To>(from, bytes, outputs, output);
  } else if (misalignment % 4 == 0) {
    done = move_as<u32, 4, From, To>(from, bytes, outputs, output);
  }
  if (done < bytes) move_as<u8, 4, From, To>(from + done, bytes - done, outputs, [&](u32 i) { return output(i) + done; });
}
