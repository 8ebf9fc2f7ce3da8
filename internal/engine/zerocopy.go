package engine

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// This file has the interpreter's part in a zero-copy collective. A call whose plan has an Offer first offers its buffers, or declines.
// If all the ranks of the host have offered, the zero-copy plan takes the place of the staged one.

// begin starts a collective on host memory, which has been signed.
func (it *interpreter) begin(op *operation.Checked, cached *cachedPlan) {
	it.takeBuffers(op.Out, op.In, op.Bytes)
	if !it.offer(cached, op.Out, op.In) {
		it.load(cached.Plan)
	}
}

// offer offers an operation's buffers, if its plan asks for that and they are shareable. It reports whether it has.
func (it *interpreter) offer(cached *cachedPlan, out, in unsafe.Pointer) bool {
	offer := cached.Offer
	switch {
	case offer == nil:
		return false
	case offer.Declines:
		it.offers.Decline(it.signature.Seq)
		return false
	case !it.offers.Offer(&it.signature, unsafe.Slice((*byte)(in), offer.Src), unsafe.Slice((*byte)(out), offer.Dst), cached.shape.InPlace):
		return false
	}
	it.plan, it.unsettled = cached.Plan, cached
	it.blockedOn = transport.Anyone
	return true
}

// settle loads the plan that the answers of the host's ranks call for, or reports false if one is missing.
func (it *interpreter) settle() bool {
	it.mapped, it.blockedOn = it.offers.Settle()
	if it.blockedOn != transport.Anyone {
		return false
	}
	cached := it.unsettled
	it.unsettled = nil
	if it.mapped == nil {
		it.load(cached.Plan)
		return true
	}
	it.load(it.plans.zeroCopy(cached, it.mapped.InPlace))
	if it.signature.Op == reduce.ScaledSum {
		for index, rank := range it.host {
			if rank != it.rank {
				it.factors[rank] = it.mapped.Ranks[index].Factor
			}
		}
	}
	return true
}

// readsAreValid is asked before anything that this rank has computed can count. It halts the work if that came from a buffer
// which its owner had taken back. The owner's notice of the real cause is then on its way.
func (it *interpreter) readsAreValid() bool {
	if it.mapped == nil {
		return true
	}
	owner := it.offers.Withdrawn()
	if owner != transport.Anyone {
		notice := &failure.Notice{Cause: failure.Unreachable, Rank: it.host[owner], Detail: "it took back its buffers"}
		it.health.suspect(notice, causeWait)
	}
	return owner == transport.Anyone
}

// finishReading reports whether all the ranks of the host have finished with each other's buffers.
func (it *interpreter) finishReading() bool {
	it.readAll = it.readAll || it.readsAreValid()
	if !it.readAll {
		return false
	}
	it.blockedOn = it.offers.Finish()
	return it.blockedOn == transport.Anyone
}

// chunksRead returns a count that rises while any rank of the host reads in a zero-copy call.
func (it *interpreter) chunksRead() uint64 {
	if it.offers == nil {
		return 0
	}
	return it.offers.Chunks()
}

// departed notes that a rank has closed. If it was on this host, its memory may be held by nothing but this rank's mappings.
func (it *interpreter) departed(rank int) {
	if it.offers != nil && slices.Contains(it.host, rank) {
		it.offers.Desert()
	}
}

// withdraw takes this rank's buffers back from its peers, for good.
func (it *interpreter) withdraw() {
	if it.offers != nil {
		it.offers.Withdraw()
	}
}
