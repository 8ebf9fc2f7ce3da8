// Package quant has the format in which a quantised reduction crosses the network, and the CPU kernels that write and read it.
//
// # The format
//
// Values are quantised in blocks of 32. A block has a scale, which is a bfloat16, and a signed code of 8 or 4 bits for
// each value. A value stands for its code times the scale. The last block of a run is padded with zeros.
//
// A run of blocks holds all its codes first, and then all its scales. With 4 bits, byte i of a block holds the code of
// value i in its low half, and that of value i+16 in its high half. Codes are in two's complement.
//
// Let L be the largest code, 127 or 7, and M the largest magnitude in a block. The scale is M/L, rounded up. It is at least the
// least normal float, so that it has an inverse, and at most the largest number of which L times is finite. A code is the value
// times the inverse of the scale, rounded to the nearest integer with ties to even, and limited to ±L.
//
// A block with an infinity or a NaN has the sign bit of its scale set. There the codes ±L stand for the infinities, and
// -L-1 for NaN. Its finite values are quantised as above, with L-1 in place of L.
//
// All arithmetic is in float32, with no fused multiply-add. So every processor and every GPU makes the same bits.
//
// # The kernels
//
// The portable kernels in Go define the bits. The programs in ../reduce/gen write kernels for AVX2, AVX-512 and NEON that make
// the same ones. Those leave infinities, NaN and the very largest floats to the portable kernels, which are much slower.
//
// Of tutti's packages, quant imports only elem and reduce. It starts no goroutine, and a Job belongs to one at a time.
package quant
