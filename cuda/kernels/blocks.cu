// The block family: gathers and scatters a list of pieces.

#include "move.cuh"

constexpr u32 MOST_PIECES = 64;  // of one block

// The arguments are the destination, the source, the number of pieces, how many each block takes, and the list's form.
// If the form is 0, each piece is three words: its offsets in the destination and in the source, and its size.
// Otherwise the form's low half is the size of all pieces, and its high half is a shift. Each piece is then one word,
// whose low and high halves are those two offsets, shifted right.
KERNEL(blocks) {
  __shared__ u64 words[3 * MOST_PIECES];
  const u32 common_size = launch.args[4], shift = launch.args[4] >> 32, width = common_size ? 1 : 3;
  const u64 first = blockIdx.x * launch.args[3];
  const u32 count = min(launch.args[3], launch.args[2] - first);
  if (threadIdx.x < width * count) words[threadIdx.x] = __ldcv(launch.job + width * first + threadIdx.x);
  __syncthreads();
  for (const u64 *piece = words; piece < words + width * count; piece += width) {
    const u64 to = launch.args[0] + (common_size ? (u64)(u32)piece[0] << shift : piece[0]);
    const u64 from = launch.args[1] + (common_size ? piece[0] >> 32 << shift : piece[1]);
    move((const u8 *)from, common_size ? common_size : piece[2], (to | from) % 16, 1, [&](u32) { return (u8 *)to; });
  }
  finish(launch);
}
