// The block family: gathers and scatters a list of pieces, each of which is two offsets and a size.

#include "move.cuh"

constexpr u32 MOST_PIECES = 64;  // of one block

// The arguments are the destination, the source, the number of pieces, and how many each block takes.
KERNEL(blocks) {
  __shared__ u64 pieces[3 * MOST_PIECES];
  const u64 first = blockIdx.x * launch.args[3];
  const u32 count = min(launch.args[3], launch.args[2] - first);
  if (threadIdx.x < 3 * count) pieces[threadIdx.x] = __ldcv(launch.job + 3 * first + threadIdx.x);
  __syncthreads();
  for (const u64 *piece = pieces; piece < pieces + 3 * count; piece += 3) {
    const u64 to = launch.args[0] + piece[0], from = launch.args[1] + piece[1];
    move((const u8 *)from, piece[2], (to | from) % 16, 1, [&](u32) { return (u8 *)to; });
  }
  finish(launch);
}
