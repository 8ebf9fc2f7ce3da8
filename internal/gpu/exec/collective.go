package exec

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// hasDirectPath reports whether writeJob computes a collective correctly. It does if the buffer roles say all about the
// result: every destination gets its block of every source, or the reduction of those. The roles cannot show that
// themselves, since a prefix sum has those of an AllReduce. So any kind that is not listed here is staged.
func hasDirectPath(kind operation.Kind) bool {
	switch kind {
	case operation.AllReduce, operation.Reduce, operation.ReduceScatter, operation.ReduceScatterV,
		operation.Broadcast, operation.AllGather, operation.AllGatherV, operation.AllToAll, operation.AllToAllV,
		operation.Gather, operation.GatherV, operation.Scatter, operation.ScatterV:
		return true
	}
	return false
}

// collective is the program of a direct collective among the GPUs of one host.
//
// When their streams have reached it, the ranks all-gather their buffer descriptors. The first rank on each GPU, its
// launcher, then runs one kernel for all the ranks there, since separate processes would have to take turns on the GPU.
// A barrier then tells every rank that all kernels have ended.
type collective struct {
	*batch
	unpaced
	call   operation.Call
	state  directState
	signal gpu.Signal // raised to 1 once the job is written, and released after the barrier
	factor func() float64
	part   engine.Op

	descriptors []uint64 // this rank's own descriptor, followed by the gathered descriptors of all ranks
	job         []uint64 // nil unless this rank is a launcher

	// The stream reaches these event values in this order. One that the rank does not need is 0.
	sourceReady, kernelEnded, resultCopied uint32
}

// descriptor tells the launchers where one rank's buffers are. Its memory layout is its wire format.
// For a vector kind it is followed by the blocks of the destination, and then by those of the source.
type descriptor struct {
	refs   [2]gpu.Ref // by side
	factor float64
}

const (
	descriptorWords = int(unsafe.Sizeof(descriptor{})) / 8
	blockWords      = int(unsafe.Sizeof(block{})) / 8

	// ownDescriptor takes the place of a rank, to select the descriptor that this rank sends.
	ownDescriptor = -1
)

func (b *batch) addCollective(op *deviceOp, signal gpu.Signal) (engine.Program, error) {
	x := b.executor
	op.Direct = true
	p := &collective{batch: b, call: op.Call, signal: signal, factor: b.addFactor(op)}
	p.descriptors = make([]uint64, (1+x.config.Size)*p.stride())
	if op.Kind.Vector() {
		copy(p.vectorBlocks(ownDescriptor, dstSide), op.dst.blocks)
		copy(p.vectorBlocks(ownDescriptor, srcSide), op.src.blocks)
	}
	ipc := slices.ContainsFunc(x.launchers, func(rank int) bool { return x.needsIPC(x.peers[rank]) })
	src, err := b.export(&op.src, exportOptions{ipc: ipc, source: true, mustCopy: op.InPlace && blockedSides(op.Kind) == 2})
	if err != nil {
		return nil, err
	}
	dst, err := b.export(&op.dst, exportOptions{ipc: ipc})
	if err != nil {
		return nil, err
	}
	p.descriptor(ownDescriptor).refs = [2]gpu.Ref{dstSide: dst, srcSide: src}
	p.sourceReady = b.list.Record()

	if x.isLauncher() {
		var launch gpu.Launch
		if launch, p.job, err = b.list.NewLaunch(x.abortFlag, x.jobWords(op.Op)); err != nil {
			return nil, err
		}
		b.list.WaitFor(signal, 1)
		p.kernelEnded = b.list.Launch(p.kernel(), p.gridSize(), launch)
	}
	// A launcher waits here too. Another GPU's kernel may still use its buffers, and its own may have been aborted.
	b.list.WaitFor(signal, gpu.Released)
	if dst.Address != op.dst.at { // the result is in a bounce buffer
		copyBlocks(b.list, op.dst.at, dst.Address, op.dst.blocks)
		p.resultCopied = b.list.Record()
	}
	return p, nil
}

func (p *collective) kernel() gpu.Kernel {
	if p.call.Kind.Reduces() {
		return gpu.Kernel{Family: gpu.ReduceFamily, Type: p.call.Type}
	}
	return gpu.Kernel{Family: gpu.CopyFamily}
}

// gridSize returns the number of thread blocks to launch. It must be chosen before the descriptors have been exchanged.
func (p *collective) gridSize() int {
	device, n := p.executor.device, p.executor.config.Size
	if p.call.Kind.Pairwise() { // the other ranks' counts are not known yet
		return device.MaxBlocks()
	}
	bytes := countBytes(&p.call)
	switch blockedSides(p.call.Kind) {
	case 2:
		return device.GridSize(n*n*max(bytes, tile), tile)
	case 1:
		return device.GridSize(n*max(bytes, tile), tile)
	default: // the reduce kernel's tile is smaller for 8- and 16-bit types, which it widens in registers
		return device.GridSize(bytes, min(p.call.Type.Size(), 4)*tile/4)
	}
}

// stride returns the number of words from one descriptor to the next.
func (p *collective) stride() int {
	if p.call.Kind.Vector() {
		return descriptorWords + 2*blockWords*p.executor.config.Size
	}
	return descriptorWords
}

func (p *collective) descriptor(rank int) *descriptor {
	return (*descriptor)(unsafe.Pointer(&p.descriptors[(1+rank)*p.stride()]))
}

// vectorBlocks returns the blocks that follow a rank's descriptor.
func (p *collective) vectorBlocks(rank int, s side) []block {
	n := p.executor.config.Size
	first := (1+rank)*p.stride() + descriptorWords + int(s)*n*blockWords
	return unsafe.Slice((*block)(unsafe.Pointer(&p.descriptors[first])), n)
}

// block returns the part of a rank's buffer that it receives from, or sends to, another rank.
func (p *collective) block(rank int, s side, other int) block {
	if !isBlocked(p.call.Kind, s) {
		other = 0
	}
	if p.call.Kind.Vector() {
		return p.vectorBlocks(rank, s)[other]
	}
	size := countBytes(&p.call)
	return block{other * size, size}
}

// address returns this process's address for such a block, or 0 if the block is empty.
func (p *collective) address(rank int, s side, other int) gpu.Pointer {
	b := p.block(rank, s, other)
	if b.size == 0 {
		return 0
	}
	return p.resolve(p.executor.peers[rank], &p.descriptor(rank).refs[s]) + gpu.Pointer(b.start)
}

// Next implements engine.Program.
func (p *collective) Next() engine.Turn {
	switch p.state {
	case awaitingStream:
		if !p.poll(p.sourceReady) {
			return p.waitOrFail()
		}
		p.state = exchanging
		p.exposed++
		own := p.descriptor(ownDescriptor)
		own.factor = p.factor()
		p.part.Call = operation.Call{Kind: operation.AllGather, Type: elem.Uint64, Count: int64(p.stride())}
		p.part.Out, p.part.In = unsafe.Pointer(p.descriptor(0)), unsafe.Pointer(own)
		return engine.Turn{Part: &p.part}

	case exchanging:
		if mismatch := p.checkCounts(); mismatch != nil {
			return engine.Turn{Failure: mismatch}
		}
		p.state = awaitingKernel
		if p.job != nil {
			p.writeJob()
			if p.failed() {
				p.job[taskCountWord] = 0 // the kernel will still run when the stream is released
				return p.waitOrFail()
			}
			p.list.Raise(p.signal, 1)
		}
		fallthrough

	case awaitingKernel:
		if !p.poll(p.kernelEnded) {
			return p.waitOrFail()
		}
		if p.job != nil && p.executor.abortFlagSet() {
			return p.executor.abortedTurn()
		}
		p.state = completing
		p.part.Call = operation.Call{Kind: operation.Barrier}
		return engine.Turn{Part: &p.part}

	default:
		p.list.Raise(p.signal, gpu.Released)
		if !p.poll(p.resultCopied) {
			return p.waitOrFail()
		}
		p.exposed--
		return engine.Turn{Done: true}
	}
}

// uses reports whether a rank uses one of its buffers.
func (p *collective) uses(rank int, s side) bool {
	dst, src := p.call.Kind.Roles(rank == int(p.call.Root))
	if s == dstSide {
		return dst != operation.Unused
	}
	return src != operation.Unused
}

// sends reports whether data goes from one rank to another.
func (p *collective) sends(from, to int) bool { return p.uses(from, srcSide) && p.uses(to, dstSide) }

// checkCounts compares the counts that only two ranks know, and that the call signature therefore does not cover.
func (p *collective) checkCounts() *failure.Notice {
	if !p.call.Kind.Pairwise() {
		return nil
	}
	for from := range p.executor.config.Size {
		for to := range p.executor.config.Size {
			sent, expected := p.block(from, srcSide, to).size, p.block(to, dstSide, from).size
			if sent == expected || !p.sends(from, to) {
				continue
			}
			size := p.call.Type.Size()
			detail := fmt.Sprintf("in %v, rank %d sends %d %v to rank %d, which expects %d",
				p.call.Kind, from, sent/size, p.call.Type, to, expected/size)
			return &failure.Notice{Cause: failure.Mismatched, Rank: from, Other: to, Detail: detail}
		}
	}
	return nil
}

// writeJob writes this GPU's share of the collective, and maps the buffers that it needs.
func (p *collective) writeJob() {
	x := p.executor
	w := newJobWriter(p.job, p.call.Op)
	var local []int // the ranks on this GPU
	for rank := range x.config.Size {
		if p.call.Op == reduce.ScaledSum {
			w.addWeight(p.descriptor(rank).factor, p.call.Type)
		}
		if x.peers[rank].GPU == x.self.GPU {
			local = append(local, rank)
		}
	}
	switch {
	case !p.call.Kind.Reduces():
		p.writeCopies(&w, local)
	case isBlocked(p.call.Kind, srcSide):
		p.writeBlockReductions(&w, local)
	default:
		p.writeSliceReduction(&w)
	}
}

// writeSliceReduction is for a reduction with one result. Each GPU reduces one slice of it, and writes that to every destination.
func (p *collective) writeSliceReduction(w *jobWriter) {
	x := p.executor
	bytes := p.block(0, srcSide, 0).size
	sliceSize := (bytes/len(x.launchers)/tile + 1) * tile
	index := slices.Index(x.launchers, x.config.Rank)
	start, end := min(bytes, sliceSize*index), min(bytes, sliceSize*(index+1))

	inputs := make([]gpu.Pointer, x.config.Size)
	for from := range inputs {
		inputs[from] = p.address(from, srcSide, 0) + gpu.Pointer(start)
	}
	outputs := make([]gpu.Pointer, 0, x.config.Size)
	for to := range x.config.Size {
		if p.uses(to, dstSide) {
			outputs = append(outputs, p.address(to, dstSide, 0)+gpu.Pointer(start))
		}
	}
	w.addTask(end-start, inputs, outputs)
}

// writeBlockReductions is for a reduction with a result for each rank. Each GPU computes those of its own ranks.
func (p *collective) writeBlockReductions(w *jobWriter, local []int) {
	inputs := make([]gpu.Pointer, p.executor.config.Size)
	for _, to := range local {
		for from := range inputs {
			inputs[from] = p.address(from, srcSide, to)
		}
		w.addTask(p.block(to, dstSide, 0).size, inputs, []gpu.Pointer{p.address(to, dstSide, 0)})
	}
}

// writeCopies fills the destinations of this GPU's ranks. It reads each source block once, however many of them get it.
func (p *collective) writeCopies(w *jobWriter, local []int) {
	var outputs []gpu.Pointer
	for from := range p.executor.config.Size {
		var input gpu.Pointer
		for i, to := range local {
			if p.sends(from, to) {
				input = p.address(from, srcSide, to)
				if output := p.address(to, dstSide, from); output != input { // a block that is in place needs no copy
					outputs = append(outputs, output)
				}
			}
			if isBlocked(p.call.Kind, srcSide) || i == len(local)-1 {
				w.addTask(p.block(from, srcSide, to).size, []gpu.Pointer{input}, outputs)
				outputs = outputs[:0]
			}
		}
	}
}
