package gpu

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// staged runs an operation on mirrors of its buffers in pinned host memory. To other ranks it is an operation on host
// memory like any other. The engine starts on each chunk when it has come from the GPU, which takes each back when it is final.
type staged struct {
	*batch
	factor            func() float64
	part              engine.Op
	own               signal // chunks of the destination that are final
	begun             uint32
	fetched           []uint32 // the mark behind each chunk of the source
	ended             uint32
	inChunk, outChunk int
	running           bool
}

// chunkFor cuts blocks into enough chunks to overlap, but not so many that a script fills its stream.
func chunkFor(largest, blocks int) int {
	const least, mostChunks, mostCopies = 1 << 20, 16, 64
	chunks := min(max(mostCopies/max(blocks, 1), 1), mostChunks)
	return max(least, (largest+chunks-1)/chunks)
}

func (b *batch) addStaged(o *operand, own signal) (engine.Program, error) {
	p := &staged{batch: b, part: *o.Op, own: own, factor: b.fetchFactor(o)}
	p.begun = b.mark()
	if o.Kind == operation.Recv {
		p.begun = 1 // its mirror is its own, so it need not wait for the other receives
	}
	p.part.InPlace = false
	inExtent, inLargest := o.src.measure()
	outExtent, outLargest := o.dst.measure()
	in, err := b.borrow(&b.device.pinned, inExtent)
	if err != nil {
		return nil, err
	}
	out, err := b.borrow(&b.device.pinned, outExtent)
	if err != nil {
		return nil, err
	}
	p.part.In, p.part.Out = unsafe.Pointer(&in.Bytes[0]), unsafe.Pointer(&out.Bytes[0])
	p.inChunk, p.outChunk = chunkFor(inLargest, len(o.src.blocks)), chunkFor(outLargest, len(o.dst.blocks))
	for from := 0; from < inLargest; from += p.inChunk {
		b.copyBlocks(in.At, o.src.at, o.src.blocks, from, from+p.inChunk)
		p.fetched = append(p.fetched, b.mark())
	}
	for from := 0; from < outLargest; from += p.outChunk {
		due := from/p.outChunk + 1
		if from+p.outChunk >= outLargest {
			due = released // the last chunk waits until the whole operation has succeeded
		}
		b.await(own, due)
		b.copyBlocks(o.dst.at, out.At, o.dst.blocks, from, from+p.outChunk)
		b.mark()
	}
	if outLargest == 0 && o.Kind != operation.Send {
		b.await(own, released)
	}
	p.ended = b.mark()
	return p, nil
}

func (p *staged) Next() engine.Turn {
	if !p.running {
		if !p.poll(p.begun) {
			return p.wait()
		}
		p.running, p.part.Factor = true, p.factor()
		return engine.Turn{Part: &p.part, Size: int(p.part.Count) * p.part.Type.Size()}
	}
	if p.raise(p.own, released); !p.poll(p.ended) {
		return p.wait()
	}
	return engine.Turn{Done: true}
}

func (p *staged) Ready(bytes int) bool {
	chunks := min((bytes+p.inChunk-1)/p.inChunk, len(p.fetched))
	if chunks == 0 || p.poll(p.fetched[chunks-1]) {
		return true
	}
	if notice := p.wait().Failure; notice != nil {
		p.member.Fail(notice)
	}
	return false
}

func (p *staged) Produced(bytes int) {
	p.raise(p.own, bytes/p.outChunk)
	p.poll(0)
}
