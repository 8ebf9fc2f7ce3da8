package engine

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// This file is the part of the fast path for a small collective on one host, where stepping through the plan would cost more
// than the cache misses do. It runs a plan.OneShot, and writes to the staging buffer just what the steps would, so
// each peer may take either path. It leaves anything but a prompt success to the steps.

// besideFlag is how much of an inline slot is in the flag's own cache line.
const besideFlag = 16

// worthRunning returns a plan's one-shot, or nil if the steps are faster. They can store a large source past the cache, which
// pays between distant cores unless a copy takes its lines without fetching them.
func worthRunning(shot *plan.OneShot) *plan.OneShot {
	if shot != nil && shot.Size >= reduce.MinPortion && reduce.CopyFetchesLines(shot.Size) {
		return nil
	}
	return shot
}

// publishOneShot shows this rank's source to its peers, if they need it. It does nothing, and reports false, if the slot is not free.
func (it *interpreter) publishOneShot(shot *plan.OneShot, in unsafe.Pointer) bool {
	round, size := it.base, shot.Size
	if shot.Publishes {
		if _, free := it.staging.Claim(round); !free {
			return false
		}
		reduce.Copy(it.published(it.rank, round, size), in, size, false)
		it.staging.Publish(round, 0, &it.signature)
	}
	if size > besideFlag && reduce.CopyFetchesLines(size) {
		// The next call is likely to have the same size, and any rank may be its root.
		sys.PrefetchForWrite(it.published(it.rank, round+1, size), size)
	}
	return true
}

// finishOneShot reads what the peers have published, and reports whether it could.
func (it *interpreter) finishOneShot(shot *plan.OneShot, out, in unsafe.Pointer, waits bool) bool {
	// What does not depend on the peers comes before the wait, where it costs nothing.
	job, round := &it.job, it.base
	for rank := shot.First; rank < shot.End; rank++ {
		source := in
		if rank != it.rank {
			source = it.published(rank, round, shot.Size)
		}
		job.Inputs = append(job.Inputs, unsafe.Add(source, shot.Offset))
		if it.signature.Op == reduce.Avg {
			job.Weights = append(job.Weights, 1)
		}
	}
	if !it.awaitOneShot(shot, waits) {
		job.Reset()
		return false
	}

	switch {
	case shot.Size == 0 || len(job.Inputs) == 0:
	case shot.Reduces:
		job.Op, job.Type = it.signature.Op, it.signature.Type
		job.Out, job.Size = out, shot.Block
		job.NonTemporal = false
		job.Run()
	default:
		for i, input := range job.Inputs {
			if to := unsafe.Add(out, i*shot.Block); to != input {
				reduce.Copy(to, input, shot.Block, false)
			}
		}
	}
	job.Reset()
	if shot.AwaitsAll {
		it.staging.Passed(round)
	}
	it.staging.Finish(round)
	it.base++
	return true
}

// awaitOneShot reports whether the ranks that a one-shot reads have published, for the same call. It waits briefly, or not at all.
func (it *interpreter) awaitOneShot(shot *plan.OneShot, waits bool) bool {
	if waits && shot.Symmetric && len(it.cpuSharers) > 0 {
		it.spinForOtherCPUs(it.base)
	}
	for rank, idlePasses := shot.First, 0; rank < shot.End; {
		if rank == it.rank {
			rank++
			continue
		}
		switch theirs := it.staging.Published(rank, it.base, 0); {
		case theirs != nil && theirs.Record == it.signature.Record:
			rank++
		case theirs != nil || !waits || idlePasses == it.thread.BriefWait():
			return false
		default:
			idlePasses++
			it.thread.Pause(idlePasses)
		}
	}
	return true
}

// published returns where a rank publishes that many bytes.
func (it *interpreter) published(rank int, round uint64, size int) unsafe.Pointer {
	if size <= plan.InlineSize {
		return it.staging.Inline(rank, round, 0)
	}
	return it.staging.Slot(rank, round)
}

// spinForOtherCPUs lets the last rank to publish on an oversubscribed CPU spin a little for the ranks of the other CPUs.
// A yield would only run the ranks that share its CPU, which wait for the same thing, and each switch costs microseconds.
func (it *interpreter) spinForOtherCPUs(round uint64) {
	const maxSpins = 100 // a few microseconds
	for _, rank := range it.cpuSharers {
		if it.staging.Published(rank, round, 0) == nil {
			return
		}
	}
	for rank, spins := 0, 0; rank < it.size && spins < maxSpins; {
		if it.staging.Published(rank, round, 0) != nil {
			rank++
		} else {
			it.system.Relax()
			spins++
		}
	}
}

// skipPublish has a plan that has just been loaded begin after what publishOneShot has done.
func (it *interpreter) skipPublish() {
	it.step = 1 + slices.IndexFunc(it.plan.Steps, func(s plan.Step) bool { return s.Action == plan.Publish })
}
