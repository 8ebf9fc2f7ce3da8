package transfer

import (
	"context"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/onesided"
	"github.com/tutti-ccl/tutti/internal/operation"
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

	// If Heads is not 0, only that many heads of each block move, from SrcHead on to DstHead on.
	// The two regions may then have different numbers of heads, as under different degrees of tensor parallelism.
	DstHead, SrcHead, Heads int
}

// Op is a transfer that has not been run. Making one checks and does nothing, and it may be run any number of times.
type Op struct{ op onesided.Op }

// Push copies ranges of a local region to a peer's. Where destinations overlap, either source may win.
func Push(dst Handle, src *Region, ranges ...Range) Op {
	return Op{onesided.Op{Kind: onesided.Push, Local: src.impl(), Remote: onesided.Handle(dst), Ranges: asPieces(ranges)}}
}

// Pull copies ranges of a peer's region to a local one.
func Pull(dst *Region, src Handle, ranges ...Range) Op {
	return Op{onesided.Op{Local: dst.impl(), Remote: onesided.Handle(src), Ranges: asPieces(ranges)}}
}

// PushBlocks copies blocks of a local cache to a peer's. What moves must have the same size in both.
func PushBlocks(dst Handle, src *Region, blocks Blocks) Op {
	return Op{onesided.Op{Kind: onesided.Push, Local: src.impl(), Remote: onesided.Handle(dst), Blocks: (*onesided.Blocks)(&blocks)}}
}

// PullBlocks copies blocks of a peer's cache to a local one. What moves must have the same size in both.
func PullBlocks(dst *Region, src Handle, blocks Blocks) Op {
	return Op{onesided.Op{Local: dst.impl(), Remote: onesided.Handle(src), Blocks: (*onesided.Blocks)(&blocks)}}
}

// Note moves no data, and gives the linked agent at an address a note as an [Event].
func Note(peer string, note []byte) Op {
	return Op{onesided.Op{Kind: onesided.Note, Peer: peer}}.Notify(note)
}

// Renew moves no data, and starts the lease of a peer's grant over. It fails with [ErrRevoked] if the grant has ended.
func Renew(grant Handle) Op {
	return Op{onesided.Op{Kind: onesided.Renew, Remote: onesided.Handle(grant)}}
}

// Condition is something that a transfer can wait for, such as a [Request] or a CUDA event of package cuda.
type Condition interface {
	// Wait returns nil once the condition holds, and an error if it never will or if ctx ends.
	Wait(ctx context.Context) error
}

// After returns the transfer with one more condition. [Agent.Start] checks its arguments and returns, and the transfer
// begins once all its conditions hold. If one fails, the transfer fails with that error and moves nothing.
func (o Op) After(condition Condition) Op {
	o.op.After = append(slices.Clip(o.op.After), condition)
	return o
}

// Notify returns the transfer with a note, which the peer gets as an [Event] once all the data has moved.
func (o Op) Notify(note []byte) Op {
	o.op.Notify = true
	o.op.Note = note
	return o
}

// String names the kind of transfer, and the peer or its region.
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

// Poll reports whether the transfer has ended, and if so its result. It does not wait.
func (r *Request) Poll() (ended bool, err error) {
	if !operation.Ended(r.Done()) {
		return false, nil
	}
	return true, r.Wait(context.Background())
}

// Cancel stops the transfer, and returns its result: nil if it was complete already. It waits half a
// second at most for the peer to confirm that nothing more will land; see [ErrUnconfirmed].
func (r *Request) Cancel() error { return r.impl().Cancel() }
