package exec

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Within a host, a sender sends an offer in place of its data, and the engine matches that like any message.
//
// If the two ranks share a GPU and the sender's buffer can be mapped, the receiver copies it and acknowledges that.
// Otherwise the receiver acknowledges the offer. The sender then copies each chunk into a slot of its window and sends the
// slot's number, and the receiver copies the chunk from there and acknowledges it.

// offer tells a receiver where the data is. Its memory layout is its wire format.
type offer struct {
	src    gpu.Ref
	mapped bool // the receiver can copy from src
	// tag is that of the acknowledgements, and the slots' numbers have the one below it.
	// Both are negative, so that no caller's message can match them.
	tag int
}

// message is what the programs of all Sends and Recvs have in common.
type message struct {
	*batch
	op    *deviceOp
	size  int
	state messageState
	part  engine.Op

	offer offer
	slot  int // as it is sent or received
	moved int // the bytes in the chunks that have been dealt with
}

type messageState int

const (
	unstarted     messageState = iota // the stream has not reached the message
	offering                          // the engine is moving the offer, or the whole of a staged message
	acknowledging                     // it is moving an acknowledgement
	announcing                        // it is moving a slot's number
	copying                           // the GPU is copying
)

func (b *batch) newMessage(op *deviceOp) message {
	return message{batch: b, op: op, size: countBytes(&op.Call), part: engine.Op{Checked: op.Checked}}
}

func (x *Executor) prepareMessage(op *deviceOp) demand {
	peer, size := x.localPeer(op.Peer), countBytes(&op.Call)
	throughWindow := demand{jobs: divideUp(size, windowChunk), blocks: min(divideUp(size, gpu.Row), x.paths.linkBlocks)}
	throughWindow.window = op.Kind == operation.Send && size > 0
	switch {
	case !x.onSameGPU(peer):
		return throughWindow
	case op.Kind == operation.Send:
		op.srcRef, op.mappable = x.export(op.src, x.needsIPC(peer))
		if op.mappable {
			return demand{}
		}
		return throughWindow
	}
	d := demand{jobs: min(size, 1), blocks: min(divideUp(size, gpu.Row), x.device.MaxTaskBlocks()), usesPeersBuffers: peer != x.self}
	// The ranks of a job mostly use one allocator, so the receiver's own buffer tells it whether to expect chunks.
	if _, mappable := x.export(op.dst, x.needsIPC(peer) && size > windowChunk); !mappable {
		d.jobs = throughWindow.jobs
	}
	return d
}

func (m *message) moveOffer() engine.Turn {
	m.state = offering
	m.part.Out, m.part.In = unsafe.Pointer(&m.offer), unsafe.Pointer(&m.offer)
	return engine.Turn{Part: &m.part, Size: int(unsafe.Sizeof(m.offer))}
}

// moveAcknowledgement returns the turn that sends or receives an acknowledgement.
func (m *message) moveAcknowledgement(kind operation.Kind) engine.Turn {
	m.state = acknowledging
	m.part.Call, m.part.Tag = operation.Call{Kind: kind}, m.offer.tag
	return engine.Turn{Part: &m.part}
}

// moveSlot returns the turn that sends or receives a slot's number.
func (m *message) moveSlot() engine.Turn {
	m.state = announcing
	m.part.Call, m.part.Tag = operation.Call{Kind: m.op.Kind}, m.offer.tag-1
	m.part.Out, m.part.In = unsafe.Pointer(&m.slot), unsafe.Pointer(&m.slot)
	return engine.Turn{Part: &m.part, Size: int(unsafe.Sizeof(m.slot))}
}

// localSend is the program of a Send within a host.
type localSend struct {
	message
	chunks readAhead
}

// Next implements engine.Program.
func (p *localSend) Next() engine.Turn {
	x := p.executor
	switch p.state {
	case unstarted:
		if !p.arrived() {
			return x.wait()
		}
		x.messages++
		p.offer = offer{src: p.op.srcRef, mapped: p.op.mappable, tag: -2 * x.messages}
		if p.offer.mapped {
			p.exposed++
		}
		return p.moveOffer()

	case offering, announcing:
		return p.moveAcknowledgement(operation.Recv)
	}
	if p.offer.mapped {
		p.exposed--
		return engine.Turn{Done: true}
	}
	p.state = copying
	p.chunks.pass(p.moved)
	if p.moved >= p.size {
		return engine.Turn{Done: true}
	}
	if p.chunks.worker == nil {
		window, _ := x.windowOf(x.self) // its own needs no mapping
		p.chunks = readAhead{
			worker: p.worker, slots: &x.memory.windowSlots, slotsAt: window + windowMessagesAt,
			src: p.op.srcAt(), size: p.size, chunkSize: windowChunk,
		}
	}
	slot, turn := p.chunks.awaitChunk(p.batch, p.moved)
	if !turn.Done {
		return turn
	}
	p.slot = slot
	p.moved += windowChunk
	return p.moveSlot()
}

// localRecv is the program of a Recv within a host.
type localRecv struct {
	message
	ticket gpu.Ticket
}

// Next implements engine.Program.
func (p *localRecv) Next() engine.Turn {
	x, sender := p.executor, p.executor.localPeer(p.op.Peer)
	switch p.state {
	case unstarted:
		if !p.arrived() {
			return x.wait()
		}
		return p.moveOffer()

	case offering:
		if !p.offer.mapped || p.size == 0 {
			return p.moveAcknowledgement(operation.Send)
		}
		src, err := x.resolve(sender, &p.offer.src, p.worker)
		return p.copyNext(src, p.size, err)

	case announcing:
		window, err := x.windowOf(sender)
		return p.copyNext(window+gpu.Pointer(windowMessagesAt+p.slot*windowChunk), min(windowChunk, p.size-p.moved), err)

	case copying:
		if turn := p.awaitTicket(p.ticket); !turn.Done {
			return turn
		}
		return p.moveAcknowledgement(operation.Send)
	}
	if p.moved < p.size {
		return p.moveSlot()
	}
	return engine.Turn{Done: true}
}

// copyNext copies the next bytes of the message, unless finding their source has failed with err.
func (p *localRecv) copyNext(src gpu.Pointer, size int, err error) engine.Turn {
	if err != nil {
		return p.executor.failOr(err)
	}
	p.ticket = p.worker.Add(gpu.CopyTask(p.op.dstAt()+gpu.Pointer(p.moved), src, size))
	p.moved += size
	if p.moved == p.size {
		p.noMoreTasks(p.op)
	}
	p.state = copying
	return p.Next()
}
