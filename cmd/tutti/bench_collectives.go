package main

import (
	"unsafe"

	"github.com/tutti-ccl/tutti"
)

// place is a block of one rank's destination.
type place struct{ rank, ranks, root, block int }

// collective is what bench needs to know to run a collective and check its result.
type collective struct {
	ops func(dst, src tutti.Buffer, root int, c *tutti.Comm) []tutti.Op
	// source returns the rank and the block of its source that a place gets. It is nil if there is no data.
	source func(place) (rank, block int)
	// busFactor is how many times the size a rank must send, which makes bandwidths comparable between rank counts.
	busFactor func(ranks float64) float64

	dstBlocked, srcBlocked bool // the buffer has a block for each rank
	reduces, rooted        bool
	keptByRoot             bool // the root works in place, and so gets nothing
	toRoot                 bool // only the root gets a result
}

// blocks returns the number of blocks in each buffer.
func (c collective) blocks(ranks int) (dst, src int) {
	dst, src = 1, 1
	if c.dstBlocked {
		dst = ranks
	}
	if c.srcBlocked {
		src = ranks
	}
	return dst, src
}

func once(float64) float64           { return 1 }
func allButOwn(n float64) float64    { return (n - 1) / n }
func fromRoot(p place) (int, int)    { return p.root, 0 }
func fromItsRank(p place) (int, int) { return p.block, 0 }
func ownOfRoot(p place) (int, int)   { return p.root, p.rank }

// single adapts the constructor of one operation to collective.ops.
func single(op func(dst, src tutti.Buffer, root int) tutti.Op) func(tutti.Buffer, tutti.Buffer, int, *tutti.Comm) []tutti.Op {
	return func(dst, src tutti.Buffer, root int, _ *tutti.Comm) []tutti.Op { return []tutti.Op{op(dst, src, root)} }
}

var collectives = map[string]collective{
	"allreduce": {
		ops:    single(func(dst, src tutti.Buffer, _ int) tutti.Op { return tutti.AllReduce(dst, src, tutti.Sum) }),
		source: fromRoot, reduces: true, busFactor: func(n float64) float64 { return 2 * allButOwn(n) },
	},
	"reduce": {
		ops:    single(func(dst, src tutti.Buffer, root int) tutti.Op { return tutti.Reduce(dst, src, tutti.Sum, root) }),
		source: fromRoot, reduces: true, rooted: true, toRoot: true, busFactor: once,
	},
	"reducescatter": {
		ops:    single(func(dst, src tutti.Buffer, _ int) tutti.Op { return tutti.ReduceScatter(dst, src, tutti.Sum) }),
		source: ownOfRoot, reduces: true, srcBlocked: true, busFactor: allButOwn,
	},
	"broadcast": {
		ops: func(dst, src tutti.Buffer, root int, c *tutti.Comm) []tutti.Op {
			if c.Rank() == root {
				dst = src // as in MPI and PyTorch, which have no other form
			}
			return []tutti.Op{tutti.Broadcast(dst, src, root)}
		},
		source: fromRoot, rooted: true, keptByRoot: true, busFactor: once,
	},
	"allgather": {
		ops:    single(func(dst, src tutti.Buffer, _ int) tutti.Op { return tutti.AllGather(dst, src) }),
		source: fromItsRank, dstBlocked: true, busFactor: allButOwn,
	},
	"alltoall": {
		ops:    single(func(dst, src tutti.Buffer, _ int) tutti.Op { return tutti.AllToAll(dst, src) }),
		source: func(p place) (int, int) { return p.block, p.rank }, dstBlocked: true, srcBlocked: true, busFactor: allButOwn,
	},
	"gather": {
		ops:    single(tutti.Gather[tutti.Buffer]),
		source: fromItsRank, dstBlocked: true, rooted: true, toRoot: true, busFactor: allButOwn,
	},
	"scatter": {
		ops:    single(tutti.Scatter[tutti.Buffer]),
		source: ownOfRoot, srcBlocked: true, rooted: true, busFactor: allButOwn,
	},
	"sendrecv": {
		ops: func(dst, src tutti.Buffer, _ int, c *tutti.Comm) []tutti.Op {
			return []tutti.Op{tutti.Send(src, (c.Rank()+1)%c.Size(), 0), tutti.Recv(dst, (c.Rank()+c.Size()-1)%c.Size(), 0)}
		},
		source: func(p place) (int, int) { return (p.rank + p.ranks - 1) % p.ranks, 0 }, busFactor: once,
	},
	"barrier": {ops: single(func(tutti.Buffer, tutti.Buffer, int) tutti.Op { return tutti.Barrier() }), busFactor: once},
}

// elementType lets bench treat every type as bytes.
type elementType struct {
	size   int
	view   func(*buffer) tutti.Buffer
	append func(to []byte, value int) []byte
}

func element[E tutti.Element](from func(float32) E) elementType {
	size := int(unsafe.Sizeof(from(0)))
	return elementType{
		size: size,
		view: typed[E],
		append: func(to []byte, value int) []byte {
			e := from(float32(value))
			return append(to, unsafe.Slice((*byte)(unsafe.Pointer(&e)), size)...)
		},
	}
}

func native[E tutti.Element]() elementType { return element(func(x float32) E { return E(x) }) }

var elementTypes = map[string]elementType{
	"int8": native[int8](), "int16": native[int16](), "int32": native[int32](), "int64": native[int64](),
	"uint8": native[uint8](), "uint16": native[uint16](), "uint32": native[uint32](), "uint64": native[uint64](),
	"float32": native[float32](), "float64": native[float64](),
	"float16": element(tutti.ToFloat16), "bfloat16": element(tutti.ToBFloat16),
	"float8e4m3": element(tutti.ToFloat8E4M3), "float8e5m2": element(tutti.ToFloat8E5M2),
}
