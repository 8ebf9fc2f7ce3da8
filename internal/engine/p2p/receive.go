package p2p

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// inboundFrame is the frame whose payload is being read from a link.
type inboundFrame struct {
	kind     wire.Frame // 0 between frames
	into     []byte
	parts    [1][]byte // room to pass into to a transport.Vectored
	target   *Message
	buffered bool // the target is a record from the pool, and not a receive
}

// Receive reads one frame at most from each link on which a message is awaited, and reports whether anything had come.
func (e *Endpoint) Receive() (moved bool) {
	if e.wildcards.posted.count > 0 {
		moved = e.receiveForWildcards()
	}
	for _, p := range e.active {
		moved = p.pending > 0 && e.receive(p) || moved
	}
	return moved
}

// receiveForWildcards reads from the links that no pending message has Receive read.
func (e *Endpoint) receiveForWildcards() (moved bool) {
	for _, p := range e.linked {
		if p.local && p.pending == 0 && e.receive(p) {
			e.activate(p)
			moved = true
		}
	}
	if len(e.sockets) == 0 {
		return moved
	}
	e.config.Poll(e.Sockets()) // one system call, where reading would take one for each socket
	for i, p := range e.sockets {
		if p.pending == 0 && (e.fds[i].Revents != 0 || p.unread) {
			moved = e.receive(p) || moved
			e.activate(p) // even a read that finds no frame may have taken in something to answer
		}
	}
	return moved
}

// receive reads what has come of one frame, and reports whether anything had.
func (e *Endpoint) receive(p *peer) bool {
	if p.conn == nil || p.broken != nil || e.halted {
		return false
	}
	in := &p.inbound
	if in.kind == 0 {
		header, size := p.conn.Peek()
		p.unread = header != nil
		if header == nil {
			p.broken = p.conn.Err()
			return false
		}
		if !e.beginFrame(p, header, size) {
			return header.Frame != wire.Data // data that waits for room in a pipeline has not moved
		}
	}
	moved, done := p.readPayload()
	if !done {
		p.broken = p.conn.Err()
		return moved > 0
	}
	kind, m, buffered := in.kind, in.target, in.buffered
	*in = inboundFrame{}
	switch {
	case buffered:
		e.matchBuffered(p, m) // the receive of an eager message may have started while it was being read
	case kind == wire.Eager:
		p.completeEager(m)
	case kind == wire.Data && m.moved == m.size():
		p.complete(p.awaitingData.pop())
	case kind == wire.Data && m.Pipeline != nil:
		m.Pipeline.Passed(m.moved)
	}
	return true
}

// readPayload reads what has come of the inbound frame. A link that is given a payload in parts stores it past the cache, if it can.
func (p *peer) readPayload() (moved int, done bool) {
	in := &p.inbound
	if in.target != nil && in.target.Mirror != nil {
		return p.zeroCopy.ReadMirrored(in.into, in.target.Mirror)
	}
	if in.kind == wire.Data && in.target.NonTemporal {
		if vectored, ok := p.conn.(transport.Vectored); ok {
			in.parts[0] = in.into
			return vectored.ReadParts(in.parts[:])
		}
	}
	return p.conn.Read(in.into)
}

// beginFrame acts on a header and chooses where its payload goes, or reports false to leave the frame unread.
func (e *Endpoint) beginFrame(p *peer, header *wire.Header, size int) bool {
	var valid bool
	switch header.Frame {
	case wire.Eager:
		return e.beginEager(p, header, size)
	case wire.RTS:
		valid = e.beginRTS(p, header, size)
	case wire.CTS:
		valid = p.takeCTS(header.Seq, header.Count != 0) && size == 0
	case wire.Data:
		valid = p.expectsData(size)
		if valid && !p.beginData(size) {
			return false
		}
	case wire.Credit:
		p.credit += int(header.Count)
		valid = size == 0
	}
	if !valid {
		e.Halt()
		e.config.BadFrame(p.rank, fmt.Sprintf("it sent an unexpected frame of kind %d with %d bytes", header.Frame, size))
		return false
	}
	p.inbound.kind = header.Frame
	return true
}

// beginEager has an eager message read straight into its receive, if that is posted, and otherwise into the pool.
func (e *Endpoint) beginEager(p *peer, header *wire.Header, size int) bool {
	in := &p.inbound
	switch recv := e.takePosted(p, header); {
	case recv != nil:
		if !e.checkMatch(p, recv, header, size) {
			return false
		}
		in.target = recv
	case !p.deferred:
		// Often the caller is about to ask for this message, and then it need not be copied twice.
		p.deferred = true
		return false
	default:
		in.target = e.pool.get(header, size)
		in.buffered = true
	}
	in.kind = wire.Eager
	in.into = in.target.Data
	p.deferred = false
	return true
}

// beginRTS has an RTS read into the pool, and reports whether it is valid.
func (e *Endpoint) beginRTS(p *peer, header *wire.Header, size int) bool {
	if size > maxInRTS {
		return false
	}
	p.receivedRTS++
	rts := e.pool.get(header, size)
	rts.number = p.receivedRTS
	p.inbound = inboundFrame{target: rts, into: rts.Data, buffered: true}
	return true
}

// takeCTS lets the send of an RTS go on, and reports whether there is one.
func (p *peer) takeCTS(rts uint64, chunked bool) bool {
	switch send := p.awaitingCTS.take(rts); {
	case send == nil:
		return false
	case send.travelsInRTS():
		p.unreleased.push(send)
	default:
		send.chunked = chunked
		p.cleared.push(send)
	}
	return true
}

// expectsData reports whether a receive has asked for that much more of a rendezvous.
func (p *peer) expectsData(size int) bool {
	recv := p.awaitingData.head
	if recv == nil || recv == p.firstNeedingCTS || size > recv.size()-recv.moved {
		return false
	}
	return recv.Pipeline == nil || size <= PipelineChunk-recv.moved%PipelineChunk
}

// beginData has the next part of a rendezvous read into its receive, or reports false if that has no room for it yet.
func (p *peer) beginData(size int) bool {
	recv := p.awaitingData.head
	room, ready := recv.rest()
	if !ready {
		return false
	}
	p.inbound = inboundFrame{target: recv, into: room[:size]}
	recv.moved += size
	return true
}
