package engine

import (
	"cmp"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// inboundFrame is the frame whose payload is being read.
type inboundFrame struct {
	kind   wire.Frame // 0 between frames
	into   []byte
	parts  [1][]byte // room for that
	target *transfer
	early  bool // the target is a record from the pool, not a receive
}

// matchKey is the same for a message and its receive. Collectives all have one key, and so match in order.
func matchKey(h *wire.Header) uint64 {
	if h.Kind.PointToPoint() {
		return h.Digest
	}
	return 0
}

func (e *Engine) startRecv(p *peer, t *transfer) {
	e.open(p, t)
	stream, key := streamOf(&t.header), matchKey(&t.header)
	early := p.early[stream].take(key)
	if early != nil {
		e.deliverEarly(p, t, early)
	} else {
		p.posted[stream].put(key, t)
	}
}

// takePosted returns the oldest receive that a peer's message matches, or nil.
func (e *Engine) takePosted(p *peer, sent *wire.Header) *transfer {
	if e.wildcards.posted.count > 0 && sent.Kind.PointToPoint() {
		if t := e.takeWildcard(p, sent); t != nil {
			return t
		}
	}
	return p.posted[streamOf(sent)].take(matchKey(sent))
}

// agrees checks that a message comes from the call that its receive expects.
func (e *Engine) agrees(p *peer, t *transfer, sent *wire.Header, size int) bool {
	ours, theirs := &t.header.Record, &sent.Record
	same := *ours == *theirs
	if ours.Kind == operation.Recv {
		t.owner.matched = true
		same = ours.Type == theirs.Type && ours.Count == theirs.Count && ours.Direct == theirs.Direct
	} else if same {
		e.running.noteFactor(p.rank, &sent.Signature)
	}
	hasData := sent.Frame == wire.Eager || t.ridesInOffer()
	if !same || hasData && size != len(t.data) {
		e.mismatch(p.rank, *ours, *theirs)
		return false
	}
	return true
}

func (e *Engine) deliverEarly(p *peer, t, early *transfer) {
	if !e.agrees(p, t, &early.header, len(early.data)) {
		return
	}
	switch {
	case early.header.Frame == wire.Eager:
		p.owed += p.cost(&t.header, copy(t.data, early.data))
		e.complete(p, t)
	case t.ridesInOffer():
		copy(t.data, early.data)
		t.number = early.number
		if e.acceptInBatch(p, t.number) {
			e.complete(p, t)
		} else {
			p.filled.push(t)
		}
	default:
		t.number = early.number
		p.expecting.push(t)
		if p.unanswered == nil {
			p.unanswered = t
		}
	}
	e.early.put(early)
}

// receive reads what has come of one frame, and reports whether anything had.
func (e *Engine) receive(p *peer) bool {
	if p.conn == nil || p.broken != nil || e.halted() {
		return false
	}
	in := &p.inbound
	if in.kind == 0 {
		header, size := p.conn.Peek()
		if p.unread = header != nil; header == nil {
			p.broken = p.conn.Err()
			return false
		}
		if !e.route(p, header, size) {
			return true
		}
	}
	moved, done := e.read(p)
	if !done {
		p.broken = p.conn.Err()
		return moved > 0
	}
	kind, t, early := in.kind, in.target, in.early
	*in = inboundFrame{}
	switch {
	case early:
		// Its receive may have started while it was being read.
		if recv := e.takePosted(p, &t.header); recv != nil {
			e.deliverEarly(p, recv, t)
		} else {
			p.early[streamOf(&t.header)].put(matchKey(&t.header), t)
		}
	case kind == wire.Eager:
		p.owed += p.cost(&t.header, len(t.data))
		e.complete(p, t)
	case kind == wire.Data && t.moved == len(t.data):
		e.complete(p, p.expecting.pop())
	case kind == wire.Data && t.program() != nil:
		t.program().Produced(t.moved)
	}
	return true
}

// read has a link write what it can of a frame: past the cache, if it can and the whole result would only flush that.
func (e *Engine) read(p *peer) (moved int, done bool) {
	in := &p.inbound
	if in.kind == wire.Data && cmp.Or(in.target.owner, e.running.op).Bytes >= plan.NonTemporalFrom {
		if scatterer, can := p.conn.(transport.Vectored); can {
			in.parts[0] = in.into
			return scatterer.ReadParts(in.parts[:])
		}
	}
	return p.conn.Read(in.into)
}

// route acts on a header and chooses where the payload goes, or reports false to leave the frame unread.
func (e *Engine) route(p *peer, header *wire.Header, size int) bool {
	in := inboundFrame{kind: header.Frame}
	valid := size == 0
	switch header.Frame {
	case wire.Eager:
		in.target = e.takePosted(p, header)
		switch {
		case in.target != nil:
			if !e.agrees(p, in.target, header, size) {
				return false
			}
		case !p.passedOver:
			// Often the caller is about to ask for it, and then it need not be copied.
			p.passedOver = true
			return false
		default:
			in.target, in.early = e.early.get(header, size), true
		}
		in.into, p.passedOver, valid = in.target.data, false, true
	case wire.RTS:
		valid = size <= mostInOffer
		if valid {
			p.offersSeen++
			in.target, in.early = e.early.get(header, size), true
			in.target.number, in.into = p.offersSeen, in.target.data
		}
	case wire.CTS:
		t := p.offered.take(header.Seq)
		valid = valid && t != nil
		if valid && t.ridesInOffer() {
			p.unreleased.push(t)
		} else if valid {
			p.accepted.push(t)
		}
	case wire.Data:
		t := p.expecting.head
		if valid = t != nil && t != p.unanswered && size <= len(t.data)-t.moved; valid {
			in.target, in.into = t, t.data[t.moved:][:size]
			t.moved += size
		}
	case wire.Credit:
		p.credit += int(header.Count)
	default:
		valid = false
	}
	if !valid {
		detail := fmt.Sprintf("it sent an unexpected frame of kind %d with %d bytes", header.Frame, size)
		e.suspect(&failure.Notice{Cause: failure.Unreachable, Rank: p.rank, Detail: detail}, 0)
	}
	p.inbound = in
	return valid
}
