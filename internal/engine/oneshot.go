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
// Unless it waits, it gives up at the first rank that has not published.
func (it *interpreter) finishOneShot(shot *plan.OneShot, out, in unsafe.Pointer, waits bool) bool {
	round, size := it.base, shot.Size
	if waits && shot.Symmetric && len(it.cpuSharers) > 0 {
		it.spinForOtherCPUs(round)
	}

	job := &it.job
	for rank, idlePasses := shot.First, 0; rank < shot.End; {
		source := in
		if rank != it.rank {
			theirs := it.staging.Published(rank, round, 0)
			if theirs == nil && waits && idlePasses < it.thread.BriefWait() {
				idlePasses++
				it.thread.Pause(idlePasses)
				continue
			}
			if theirs == nil || theirs.Record != it.signature.Record {
				job.Reset()
				return false
			}
			source = it.published(rank, round, size)
		}
		job.Inputs = append(job.Inputs, unsafe.Add(source, shot.Offset))
		if it.signature.Op == reduce.Avg {
			job.Weights = append(job.Weights, 1)
		}
		rank++
	}

	switch {
	case size == 0 || len(job.Inputs) == 0:
	case shot.Reduces:
		job.Op, job.Type = it.signature.Op, it.signature.Type
		job.Out, job.Size = out, shot.Block
		job.NonTemporal = false
		job.Run()
	default:
		for i, input := range job.Inputs {
			reduce.Copy(unsafe.Add(out, i*shot.Block), input, shot.Block, false)
		}
	}
	job.Reset()
	if shot.Symmetric {
		it.staging.Passed(round)
	}
	it.staging.Finish(round)
	it.base++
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
