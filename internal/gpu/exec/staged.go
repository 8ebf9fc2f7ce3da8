package exec

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// staged is the program of an operation that runs on pinned host buffers with the layout of its device buffers.
// To other ranks it is an operation on host memory like any other.
//
// The copies overlap with the operation, round by round. The engine starts on each chunk of the source once the stream has
// copied it to the host, and the stream copies each chunk of the result to the device once the engine has finished it.
type staged struct {
	*batch
	part    engine.Op
	started bool // the engine has been given the part
	factor  func() float64
	signal  gpu.Signal // the number of chunks of the result that are final; released once the operation has succeeded

	srcChunk, dstChunk int // the bytes of each block that one chunk covers

	// The stream reaches these event values in this order.
	arrived      uint32
	chunkCopied  []uint32 // one for each chunk of the source
	resultCopied uint32
}

// chunkSize cuts a buffer's blocks into enough chunks for the copies to overlap with the
// operation, but not so many that their commands fill the stream's queue.
func chunkSize(largestBlock, blocks int) int {
	const (
		minChunk  = 1 << 20
		maxChunks = 16
		maxCopies = 64 // each chunk takes one copy for each block
	)
	chunks := min(max(maxCopies/max(blocks, 1), 1), maxChunks)
	return max(minChunk, (largestBlock+chunks-1)/chunks)
}

func (b *batch) addStaged(op *deviceOp, signal gpu.Signal) (engine.Program, error) {
	list := b.list
	p := &staged{batch: b, part: *op.Op, signal: signal, factor: b.addFactor(op)}
	p.arrived = list.Record()
	if op.Kind == operation.Recv {
		p.arrived = startEvent // it receives into its own host buffer, so it need not wait for the commands before it
	}
	srcExtent, srcLargest := op.src.measure()
	dstExtent, dstLargest := op.dst.measure()
	hostSrc, err := list.BorrowPinned(srcExtent)
	if err != nil {
		return nil, err
	}
	hostDst, err := list.BorrowPinned(dstExtent)
	if err != nil {
		return nil, err
	}
	p.part.In, p.part.Out = unsafe.Pointer(&hostSrc.Bytes[0]), unsafe.Pointer(&hostDst.Bytes[0])
	p.part.InPlace = false

	p.srcChunk = chunkSize(srcLargest, len(op.src.blocks))
	for from := 0; from < srcLargest; from += p.srcChunk {
		copyChunks(list, hostSrc.At, op.src.at, op.src.blocks, from, from+p.srcChunk)
		p.chunkCopied = append(p.chunkCopied, list.Record())
	}
	p.dstChunk = chunkSize(dstLargest, len(op.dst.blocks))
	for from := 0; from < dstLargest; from += p.dstChunk {
		needed := from/p.dstChunk + 1
		if from+p.dstChunk >= dstLargest {
			needed = gpu.Released // the last chunk waits until the whole operation has succeeded
		}
		list.WaitFor(signal, needed)
		copyChunks(list, op.dst.at, hostDst.At, op.dst.blocks, from, from+p.dstChunk)
		list.Record()
	}
	if dstLargest == 0 && op.Kind != operation.Send { // the wait for a Send is at the end of the batch
		list.WaitFor(signal, gpu.Released)
	}
	p.resultCopied = list.Record()
	return p, nil
}

// Next implements engine.Program.
func (p *staged) Next() engine.Turn {
	if !p.started {
		if !p.poll(p.arrived) {
			return p.waitOrFail()
		}
		p.started = true
		p.part.Factor = p.factor()
		return engine.Turn{Part: &p.part, Size: countBytes(&p.part.Call)}
	}
	p.list.Raise(p.signal, gpu.Released)
	if !p.poll(p.resultCopied) {
		return p.waitOrFail()
	}
	return engine.Turn{Done: true}
}

// Ready implements engine.Program.
func (p *staged) Ready(bytes int) bool {
	chunks := min((bytes+p.srcChunk-1)/p.srcChunk, len(p.chunkCopied))
	if chunks == 0 || p.poll(p.chunkCopied[chunks-1]) {
		return true
	}
	if cause := p.waitOrFail().Failure; cause != nil {
		p.executor.config.Fail(cause)
	}
	return false
}

// Produced implements engine.Program.
func (p *staged) Produced(bytes int) {
	p.list.Raise(p.signal, bytes/p.dstChunk)
	p.advance()
}
