package exec

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// A staged message goes through slots of the ring, and its peer sees an ordinary message on host memory.
//
// A long one is a pipeline: the link sends from one slot, or receives into it, while the GPU fills or empties another.
// A short one may have to be taken whole at any moment, or may wait long for its peer. So it is copied once more, and
// travels in ordinary memory.

func (x *Executor) prepareStaged(op *deviceOp) demand {
	size := countBytes(&op.Call)
	return demand{
		needs: needs{ring: size > 0}, jobs: divideUp(size, p2p.PipelineChunk), blocks: min(divideUp(size, gpu.Row), x.paths.linkBlocks),
	}
}

func (m *message) isShort() bool { return m.size <= p2p.MaxUnpiped }

// ringSlot returns a slot of the ring, among those that start at an offset.
func (m *message) ringSlot(slotsAt, slot int) (at gpu.Pointer, bytes []byte) {
	ring, offset := m.executor.memory.ring.Load(), slotsAt+slot*p2p.PipelineChunk
	return ring.At + gpu.Pointer(offset), ring.Bytes[offset:][:p2p.PipelineChunk]
}

// moveWhole returns the turn that sends or receives a short message.
func (m *message) moveWhole(bytes []byte) engine.Turn {
	m.state = offering
	m.part.Out, m.part.In = unsafe.Pointer(unsafe.SliceData(bytes)), unsafe.Pointer(unsafe.SliceData(bytes))
	return engine.Turn{Part: &m.part, Size: m.size}
}

// movePiped returns the turn that sends or receives a long message.
func (m *message) movePiped(pipeline p2p.Pipeline) engine.Turn {
	m.state = offering
	m.part.Out, m.part.In = nil, nil
	return engine.Turn{Part: &m.part, Pipeline: pipeline}
}

// stagedSend is the program of a staged Send, and its pipeline.
type stagedSend struct {
	message
	chunks readAhead
}

// Next implements engine.Program.
func (p *stagedSend) Next() engine.Turn {
	x := p.executor
	switch {
	case p.state == offering:
		p.chunks.pass(p.size)
		return engine.Turn{Done: true}
	case !p.arrived():
		return x.wait()
	case p.size == 0:
		return p.moveWhole(nil)
	case p.state == unstarted:
		p.state = copying
		slotsAt, _ := p.ringSlot(ringSendsAt, 0)
		p.chunks = readAhead{
			worker: p.worker, slots: &x.memory.sendSlots, slotsAt: slotsAt, src: p.op.srcAt(), size: p.size, chunkSize: p2p.PipelineChunk,
		}
	}
	if !p.isShort() {
		return p.movePiped(p)
	}
	bytes, turn := p.bytesFrom(0)
	if bytes == nil {
		return turn
	}
	defer p.chunks.pass(p.size)
	return p.moveWhole(slices.Clone(bytes))
}

// bytesFrom returns the message's bytes from an offset to the end of their chunk, or else the turn that waits for them.
func (p *stagedSend) bytesFrom(offset int) ([]byte, engine.Turn) {
	slot, turn := p.chunks.awaitChunk(p.batch, offset)
	if !turn.Done {
		return nil, turn
	}
	_, bytes := p.ringSlot(ringSendsAt, slot)
	bytes = bytes[offset%p2p.PipelineChunk:]
	return bytes[:min(len(bytes), p.size-offset)], engine.Turn{}
}

// Bytes implements p2p.Pipeline.
func (p *stagedSend) Bytes(offset int) []byte {
	bytes, turn := p.bytesFrom(offset)
	p.failOutsideTurn(turn)
	return bytes
}

// Passed implements p2p.Pipeline.
func (p *stagedSend) Passed(bytes int) { p.chunks.pass(bytes) }

// stagedRecv is the program of a staged Recv, and its pipeline.
type stagedRecv struct {
	message
	short   []byte // the whole of a short message
	hasSlot bool   // the chunk that is being received has p.slot
	ticket  gpu.Ticket
}

// Next implements engine.Program.
func (p *stagedRecv) Next() engine.Turn {
	x := p.executor
	switch {
	case p.state != unstarted:
	case !p.arrived():
		return x.wait()
	case p.isShort():
		p.short = make([]byte, p.size)
		return p.moveWhole(p.short)
	default:
		return p.movePiped(p)
	}
	if p.moved < p.size {
		if p.isShort() && copy(p.Bytes(0), p.short) == 0 {
			return x.wait()
		}
		p.Passed(p.size)
	}
	turn := p.awaitTicket(p.ticket)
	if turn.Done {
		x.memory.receiveSlots.reclaim() // while the batch still has its worker
	}
	return turn
}

// Bytes implements p2p.Pipeline.
func (p *stagedRecv) Bytes(offset int) []byte {
	if !p.hasSlot {
		p.slot, p.hasSlot = p.executor.memory.receiveSlots.take()
	}
	if !p.hasSlot {
		p.failOutsideTurn(p.awaitTicket(p.ticket))
		return nil
	}
	_, bytes := p.ringSlot(ringReceivesAt, p.slot)
	return bytes[offset%p2p.PipelineChunk:]
}

// Passed implements p2p.Pipeline. It has the GPU copy a chunk once all of that has come.
func (p *stagedRecv) Passed(bytes int) {
	if bytes-p.moved == p2p.PipelineChunk || bytes == p.size {
		slotAt, _ := p.ringSlot(ringReceivesAt, p.slot)
		p.ticket = p.worker.Add(gpu.CopyTask(p.op.dstAt()+gpu.Pointer(p.moved), slotAt, bytes-p.moved))
		p.executor.memory.receiveSlots.putOnceCopied(chunk{p.slot, p.worker, p.ticket})
		p.moved, p.hasSlot = bytes, false
	}
	p.failOutsideTurn(p.awaitTicket(p.ticket))
}
