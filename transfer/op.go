package transfer

import (
	"context"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/onesided"
)

// MaxPieces is the most ranges in one transfer, and the most blocks times layers: 4,194,304.
const MaxPieces = onesided.MaxPieces

// MaxNote is the most bytes in a notification: 16 KiB.
const MaxNote = onesided.MaxNote

// Range is Size bytes at offset Src of one region, which go to offset Dst of another.
type Range struct{ Dst, Src, Size int }

// asPieces views ranges as the internal type, without a copy. The pointer's conversion
// compiles only while the two types have the same fields.
func asPieces(ranges []Range) []memory.Piece {
	return unsafe.Slice((*memory.Piece)(unsafe.SliceData(ranges)), len(ranges))
}

// Blocks sends block Src[i] to block Dst[i], in each of some layers.
type Blocks struct {
	Dst, Src   []int
	FirstLayer int
	Layers     int // 0 for all from FirstLayer on
}

// Op is a transfer that has not been run. Making one checks and does nothing, and it may be run any number of times.
type Op struct{ op onesided.Op }

// Push copies ranges of a local region to a peer's. Where destinations overlap, either source may win.
func Push(dst Handle, src *Region, ranges ...Range) Op {
	return Op{onesided.Op{Push: true, Local: src.impl(), Remote: onesided.Handle(dst), Ranges: asPieces(ranges)}}
}

// Pull copies ranges of a peer's region to a local one.
func Pull(dst *Region, src Handle, ranges ...Range) Op {
	return Op{onesided.Op{Local: dst.impl(), Remote: onesided.Handle(src), Ranges: asPieces(ranges)}}
}

// PushBlocks copies blocks of a local cache to a peer's, whose blocks must have the same size.
func PushBlocks(dst Handle, src *Region, blocks Blocks) Op {
	return Op{onesided.Op{Push: true, Local: src.impl(), Remote: onesided.Handle(dst), Blocks: (*onesided.Blocks)(&blocks)}}
}

// PullBlocks copies blocks of a peer's cache to a local one, whose blocks must have the same size.
func PullBlocks(dst *Region, src Handle, blocks Blocks) Op {
	return Op{onesided.Op{Local: dst.impl(), Remote: onesided.Handle(src), Blocks: (*onesided.Blocks)(&blocks)}}
}

// Notify returns the transfer with a note, which the peer gets as an [Event] once all the data has moved.
func (o Op) Notify(note []byte) Op {
	o.op.Notify = true
	o.op.Note = note
	return o
}

// String names the direction and the peer's region.
func (o Op) String() string { return o.op.String() }

// Do runs a transfer. Success means that every byte is in place at its destination. A refusal writes
// nothing. After any other error the destination may hold part of the data, and the agent stays usable.
func (a *Agent) Do(ctx context.Context, op Op) error { return a.impl().Do(ctx, &op.op) }

// Start is [Agent.Do] in the background. The end of ctx cancels the transfer. The lists and the
// note may be changed at once. Transfers take turns, and end in no particular order.
func (a *Agent) Start(ctx context.Context, op Op) *Request {
	return (*Request)(a.impl().Start(ctx, &op.op))
}

// Request is a transfer that has been started. It is safe for concurrent use.
type Request onesided.Request

func (r *Request) impl() *onesided.Request { return (*onesided.Request)(r) }

// Done is closed when the transfer has ended, and the local region is no longer used.
func (r *Request) Done() <-chan struct{} { return r.impl().Done() }

// Wait returns the transfer's result, as often as it is called.
// If ctx ends first it returns ctx's error, and the transfer goes on.
func (r *Request) Wait(ctx context.Context) error { return r.impl().Wait(ctx) }

// Cancel stops the transfer, and returns its result: nil if it was complete already. It waits half a
// second at most for the peer to confirm that nothing more will land; see [ErrUnconfirmed].
func (r *Request) Cancel() error { return r.impl().Cancel() }
