package tutti

import (
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Op is an operation that has not been run. Making one checks and does nothing,
// and it may be run any number of times.
//
// Every rank must issue the same collectives in the same order. Where a buffer
// has a block for each rank, they are of equal length and in rank order. In a V
// form, block i has counts[i] elements and starts at element offsets[i]; nil
// offsets put the blocks end to end. Blocks that are written must not overlap.
//
// An operation works in place if dst is src, or if the smaller of the two is
// this rank's block of the larger. Any other overlap is refused.
type Op struct{ op operation.Op }

// AllReduce combines every rank's src into every rank's dst.
func AllReduce[D Data](dst, src D, r Reduction) Op {
	return Op{operation.Op{
		Kind: operation.AllReduce, Dst: view(dst), Src: view(src), Reduction: operation.Reduction(r),
	}}
}

// Reduce combines every rank's src into the root's dst. Elsewhere dst is ignored.
func Reduce[D Data](dst, src D, r Reduction, root int) Op {
	return Op{operation.Op{
		Kind: operation.Reduce, Dst: view(dst), Src: view(src), Reduction: operation.Reduction(r), Rank: root,
	}}
}

// ReduceScatter combines block i of every rank's src into the dst of rank i.
func ReduceScatter[D Data](dst, src D, r Reduction) Op {
	return Op{operation.Op{
		Kind: operation.ReduceScatter, Dst: view(dst), Src: view(src), Reduction: operation.Reduction(r),
	}}
}

// ReduceScatterV is [ReduceScatter] with blocks of any length. All ranks give the same counts.
func ReduceScatterV[D Data](dst, src D, counts, offsets []int, r Reduction) Op {
	return Op{operation.Op{
		Kind: operation.ReduceScatterV, Dst: view(dst), Src: view(src), SrcBlocks: layout(counts, offsets),
		Reduction: operation.Reduction(r),
	}}
}

// Quantized returns an [AllReduce], a [ReduceScatter] or a [ReduceScatterV] that rounds what crosses hosts to 8 or 4 bits a value.
// It takes a Sum, an Avg or a ScaledSum of float32, bfloat16 or float16. All ranks must make the same choice, and they get
// the same bits. Infinities and NaN survive. docs/quantization.md has the bound on the error.
func (op Op) Quantized(bits int) Op {
	op.op.Quantization.QuantizeTo(bits)
	return op
}

// WithErrorFeedback returns a quantised Sum or Avg that overwrites its src with this rank's share of what the rounding lost.
// A caller that adds its next input to that src loses nothing over time. If the operation fails, src is undefined.
func (op Op) WithErrorFeedback() Op {
	op.op.Quantization.Feedback = true
	return op
}

// Broadcast copies the root's src to every rank's dst. Elsewhere src is ignored.
func Broadcast[D Data](dst, src D, root int) Op {
	return Op{operation.Op{Kind: operation.Broadcast, Dst: view(dst), Src: view(src), Rank: root}}
}

// AllGather copies the src of rank i to block i of every rank's dst.
func AllGather[D Data](dst, src D) Op {
	return Op{operation.Op{Kind: operation.AllGather, Dst: view(dst), Src: view(src)}}
}

// AllGatherV is [AllGather] with blocks of any length. All ranks give the same counts.
func AllGatherV[D Data](dst, src D, counts, offsets []int) Op {
	return Op{operation.Op{
		Kind: operation.AllGatherV, Dst: view(dst), Src: view(src), DstBlocks: layout(counts, offsets),
	}}
}

// AllToAll copies block j of the src of rank i to block i of the dst of rank j.
func AllToAll[D Data](dst, src D) Op {
	return Op{operation.Op{Kind: operation.AllToAll, Dst: view(dst), Src: view(src)}}
}

// AllToAllV is [AllToAll] with blocks of any length, on which each sender and
// receiver must agree. In place, dst and src need the same counts and offsets.
func AllToAllV[D Data](dst, src D, dstCounts, dstOffsets, srcCounts, srcOffsets []int) Op {
	return Op{operation.Op{
		Kind: operation.AllToAllV, Dst: view(dst), Src: view(src),
		DstBlocks: layout(dstCounts, dstOffsets), SrcBlocks: layout(srcCounts, srcOffsets),
	}}
}

// Gather copies the src of rank i to block i of the root's dst. Elsewhere dst is ignored.
func Gather[D Data](dst, src D, root int) Op {
	return Op{operation.Op{Kind: operation.Gather, Dst: view(dst), Src: view(src), Rank: root}}
}

// GatherV is [Gather] with blocks of any length. Only the root's counts and offsets are read.
func GatherV[D Data](dst, src D, counts, offsets []int, root int) Op {
	return Op{operation.Op{
		Kind: operation.GatherV, Dst: view(dst), Src: view(src), DstBlocks: layout(counts, offsets), Rank: root,
	}}
}

// Scatter copies block i of the root's src to the dst of rank i. Elsewhere src is ignored.
func Scatter[D Data](dst, src D, root int) Op {
	return Op{operation.Op{Kind: operation.Scatter, Dst: view(dst), Src: view(src), Rank: root}}
}

// ScatterV is [Scatter] with blocks of any length. Only the root's counts and offsets are read.
func ScatterV[D Data](dst, src D, counts, offsets []int, root int) Op {
	return Op{operation.Op{
		Kind: operation.ScatterV, Dst: view(dst), Src: view(src), SrcBlocks: layout(counts, offsets), Rank: root,
	}}
}

// Send sends src to a peer, which may be this rank. Messages to one peer with
// one tag arrive in order. It may block until its [Recv] has been issued, so
// ranks that exchange should give both to one [Comm.Do].
func Send[D Data](src D, peer, tag int) Op {
	return Op{operation.Op{Kind: operation.Send, Src: view(src), Rank: peer, Tag: tag}}
}

// Recv receives a peer's next [Send] with that tag, which must have the type
// and length of dst. Tags are not negative, and none is a wildcard.
func Recv[D Data](dst D, peer, tag int) Op {
	return Op{operation.Op{Kind: operation.Recv, Dst: view(dst), Rank: peer, Tag: tag}}
}

// RecvAny receives the next [Send] with that tag from any rank, this one too. It sets *source
// to the sender before it ends, unless source is nil. Its buffer must be in host memory.
//
// A message goes to the first receive that was issued for it, whether that is a [Recv] or a
// RecvAny. Messages from different ranks come in no set order. Peers that close do not
// fail a RecvAny until all of them have.
func RecvAny[D Data](dst D, tag int, source *int) Op {
	return Op{operation.Op{Kind: operation.Recv, AnySource: true, Dst: view(dst), Tag: tag, Source: source}}
}

// Barrier ends on no rank before it has begun on all.
func Barrier() Op { return Op{operation.Op{Kind: operation.Barrier}} }

func layout(counts, offsets []int) operation.Layout {
	return operation.Layout{Counts: counts, Offsets: offsets}
}
