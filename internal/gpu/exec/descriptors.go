package exec

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// descriptor tells the other ranks of a host what the call signature does not. Its memory layout is its wire format.
// For a vector kind it is followed by a pair for each rank of the host.
type descriptor struct {
	dst, src          gpu.Ref // set only for the mapped algorithm
	mappable, inPlace bool
	own, largest      int // of a pairwise call: the elements in the rank's own block, and in its largest
}

// pair has the blocks that a rank exchanges with one other, in elements.
type pair struct{ sent, received block }

type block struct{ offset, count int }

const (
	descriptorWords = int(unsafe.Sizeof(descriptor{})) / 8
	pairWords       = int(unsafe.Sizeof(pair{})) / 8

	// ownDescriptor takes the place of a local rank, to select the descriptor that this rank sends.
	ownDescriptor = -1
)

// descriptors holds this rank's descriptor of a collective, followed by the gathered ones of all the ranks of its host.
type descriptors struct {
	call   *operation.Call
	peers  []*peer
	stride int
	words  []uint64
}

// describe makes this rank's descriptor. Collectives run one at a time, so they all use the executor's one set.
func (x *Executor) describe(op *deviceOp) *descriptors {
	d := &x.descriptors
	d.call, d.peers, d.stride = &op.Call, x.peers, descriptorWords
	if op.Kind.Vector() {
		d.stride += len(x.peers) * pairWords
	}
	d.words = slices.Grow(d.words[:0], (1+len(x.peers))*d.stride)[:(1+len(x.peers))*d.stride]
	own := d.of(ownDescriptor)
	*own = descriptor{dst: op.dstRef, src: op.srcRef, mappable: op.mappable, inPlace: op.InPlace, own: op.Own, largest: op.Own}
	if !op.Kind.Vector() {
		return d
	}
	sent, received := blocksOf(&op.Src, op.Own, x.size()), blocksOf(&op.Dst, op.Own, x.size())
	for rank := range sent {
		own.largest = max(own.largest, sent[rank].count, received[rank].count)
	}
	for i, p := range x.peers {
		d.pairs(ownDescriptor)[i] = pair{sent[p.rank], received[p.rank]}
	}
	return d
}

// blocksOf returns the block of each rank in a buffer of a vector kind. A buffer with no layout is one block of own elements.
func blocksOf(layout *operation.Layout, own, ranks int) []block {
	blocks := make([]block, ranks)
	offset := 0
	for rank := range blocks {
		blocks[rank].count = own
		if layout.Offsets != nil {
			offset = layout.Offsets[rank]
		}
		if layout.Counts != nil {
			blocks[rank] = block{offset, layout.Counts[rank]}
			offset += layout.Counts[rank]
		}
	}
	return blocks
}

func (d *descriptors) of(local int) *descriptor {
	return (*descriptor)(unsafe.Pointer(&d.words[(1+local)*d.stride]))
}

func (d *descriptors) pairs(local int) []pair {
	return unsafe.Slice((*pair)(unsafe.Pointer(&d.words[(1+local)*d.stride+descriptorWords])), len(d.peers))
}

// checkCounts compares the counts that only two ranks know, and that the call signature therefore does not cover.
func (d *descriptors) checkCounts() *failure.Notice {
	if !d.call.Kind.Pairwise() {
		return nil
	}
	for i, from := range d.peers {
		for j, to := range d.peers {
			_, srcRole := d.call.Kind.Roles(from.rank == int(d.call.Root))
			dstRole, _ := d.call.Kind.Roles(to.rank == int(d.call.Root))
			sent, expected := d.pairs(i)[j].sent.count, d.pairs(j)[i].received.count
			if sent == expected || srcRole == operation.Unused || dstRole == operation.Unused {
				continue
			}
			detail := fmt.Sprintf("in %v, rank %d sends %d %v to rank %d, which expects %d",
				d.call.Kind, from.rank, sent, d.call.Type, to.rank, expected)
			return &failure.Notice{Cause: failure.Mismatched, Rank: from.rank, Other: to.rank, Detail: detail}
		}
	}
	return nil
}

// largestBlock returns the bytes in the largest block that a rank of the host has in a pairwise call.
func (d *descriptors) largestBlock() (bytes int) {
	for local := range d.peers {
		bytes = max(bytes, d.of(local).largest*d.call.Type.Size())
	}
	return bytes
}

// allMappable reports whether the mapped algorithm can use every rank's buffers in place.
func (d *descriptors) allMappable() bool {
	for local := range d.peers {
		if !d.of(local).mappable {
			return false
		}
	}
	return true
}

// members returns all ranks' calls, for the mapped algorithm. The ranks are all on this host.
func (d *descriptors) members() []algo.Member {
	members, shapes := make([]algo.Member, len(d.peers)), make([]operation.Shape, len(d.peers))
	for rank := range members {
		of, shape := d.of(rank), &shapes[rank]
		shape.Call, shape.InPlace, shape.Own = *d.call, of.inPlace, of.own
		members[rank] = algo.Member{Shape: shape, Mapped: of.mappable}
		if !d.call.Kind.Vector() {
			continue
		}
		for _, p := range d.pairs(rank) {
			shape.Src.Offsets, shape.Src.Counts = append(shape.Src.Offsets, p.sent.offset), append(shape.Src.Counts, p.sent.count)
			shape.Dst.Offsets, shape.Dst.Counts = append(shape.Dst.Offsets, p.received.offset), append(shape.Dst.Counts, p.received.count)
		}
	}
	return members
}
