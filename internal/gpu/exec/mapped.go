package exec

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// This file has what only the mapped algorithm needs, in which one rank's kernel works on the buffers of all the ranks of a GPU.
// A small call takes as long as its trips between the streams and the CPUs. So the ranks exchange their descriptors and map
// their buffers while their streams are still on the way, and the kernel releases its own stream.

func (x *Executor) prepareMapped(op *deviceOp) demand {
	toOtherProcess := slices.ContainsFunc(x.peers, x.needsIPC)
	var dstOK, srcOK bool
	op.dstRef, dstOK = x.export(op.dst, toOtherProcess)
	op.srcRef, srcOK = x.export(op.src, toOtherProcess)
	op.mappable = dstOK && srcOK && !algo.OverwritesUnread(&op.Shape, x.size())

	d := demand{usesPeersBuffers: x.size() > 1, blocks: x.device.MaxTaskBlocks()}
	if !op.Kind.Pairwise() { // otherwise the other ranks' counts are not known yet
		rows := divideUp(largerBufferBytes(&op.Call, x.size()), gpu.Row)
		if dst, src := op.Kind.Roles(true); dst == operation.Blocked && src == operation.Blocked {
			rows *= x.size()
		}
		d.blocks = min(d.blocks, blocksFor(rows))
	}
	switch {
	case !op.mappable:
		d.window = true
		d.jobs = x.planIfAllAreAlike(op).Ticks()
		return d
	case !op.Kind.Vector():
		op.plan = x.planIfAllAreAlike(op)
	}
	if x.config.Rank == 0 { // which is the launcher if all can be mapped
		d.jobs = 1
	}
	return d
}

// mayExchangeEarly reports whether the collective can exchange its descriptors before its stream has arrived.
// A factor in device memory is not known until then, and a replay might have to come first.
func (p *collective) mayExchangeEarly() bool {
	x, op := p.executor, p.op
	return op.Kind.MovesData() && x.isMapped(&op.Shape) && op.factor == nil && !x.HasGraphs()
}

// planMapped settles the plan from the descriptors, and maps what it uses.
func (p *collective) planMapped() error {
	if p.plan == nil || !p.descriptors.allMappable() {
		p.plan = p.executor.mappedPlanOf(p.descriptors.members())
	}
	return p.mapBuffers()
}

// mapBuffers finds what this rank's part in the mapped algorithm uses of each rank: its buffers, or its window.
func (p *collective) mapBuffers() (err error) {
	x, a := p.executor, p.addresses
	for _, list := range [...]*[]gpu.Pointer{&a.windows, &a.mappedSrc, &a.mappedDst} {
		*list = append((*list)[:0], make([]gpu.Pointer, len(x.peers))...)
	}
	find := func(place plan.Place) bool {
		owner := place.Owner
		switch {
		case place.Space == plan.Slot && a.windows[owner] == 0:
			a.windows[owner], err = x.windowOf(x.peers[owner])
		case place.Space == plan.MappedSrc && a.mappedSrc[owner] == 0:
			a.mappedSrc[owner], err = x.resolve(x.peers[owner], &p.descriptors.of(owner).src, p.worker)
		case place.Space == plan.MappedDst && a.mappedDst[owner] == 0:
			a.mappedDst[owner], err = x.resolve(x.peers[owner], &p.descriptors.of(owner).dst, p.worker)
		}
		return err == nil
	}
	for i := 0; i < len(p.plan.Tasks()) && err == nil; i++ {
		step := &p.plan.Tasks()[i]
		if step.Sources(find); err == nil {
			step.Outputs(find)
		}
	}
	return err
}

// announceArrival counts the arrival of this rank's stream as a tick. A plan begins when all ranks have finished the
// ticks before it, so no kernel touches a buffer before its stream is there.
func (x *Executor) announceArrival() {
	x.ticks[mappedTicks]++
	x.self.shared.flags[mappedTicks].Store(uint64(gpu.NewFlag(x.ticks[mappedTicks], 0)))
}

// kernelMayRelease reports whether the stream can go on after this rank's last job, since that ends the whole call for all ranks.
func (p *collective) kernelMayRelease() bool {
	return p.mapped && p.mode == streamOrdered && len(p.ops) == 1 && len(p.plan.Tasks()) > 0 && p.descriptors.allMappable()
}
