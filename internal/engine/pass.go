package engine

import (
	"context"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Message is a Send or Recv in host memory, whose arguments have been checked.
type Message struct {
	Data             unsafe.Pointer
	Count, Peer, Tag int
	Type             elem.Type
}

// Pass is to messages what Exchange is to collectives: a short way through shared memory, on an idle
// engine. It sends one message and then receives one, either of which may be nil. It stops at
// anything but a prompt success, and what it has not done is then for Do or Start.
// Unless it waits, it receives only a message that is there already.
func (e *Engine) Pass(ctx context.Context, out, in *Message, waits bool) (sent, received bool) {
	if !e.token.TryLock() {
		return false, false
	}
	if e.undisturbed() && ctx.Err() == nil {
		sent = out != nil && e.passOut(out)
		received = in != nil && (sent || out == nil) && e.passIn(in, waits)
	}
	e.release()
	return sent, received
}

// nearby returns a peer if there is a link to it in shared memory.
func (e *Engine) nearby(rank int) *peer {
	if p := e.peers[rank]; p != nil && p.local && !p.departed && p.broken == nil {
		return p
	}
	return nil
}

func (m *Message) bytes() []byte { return unsafe.Slice((*byte)(m.Data), m.Count*m.Type.Size()) }

func (m *Message) record(kind operation.Kind, seq uint64) operation.Record {
	return operation.Record{Call: operation.Call{Kind: kind, Type: m.Type, Count: int64(m.Count)}, Seq: seq, Digest: uint64(m.Tag)}
}

func (e *Engine) passOut(m *Message) bool {
	p, data := e.nearby(m.Peer), m.bytes()
	if p == nil || creditFor(len(data)) > p.credit || len(data) > e.Passed {
		return false
	}
	began := e.journal.Begin(len(data))
	p.control.Record, p.control.Frame = m.record(operation.Send, e.messages+1), wire.Eager
	if !p.send(&p.control, data) {
		return false
	}
	e.messages, p.credit, p.released = e.messages+1, p.credit-creditFor(len(data)), p.frames
	e.journal.End(&p.control.Record, m.Peer, len(data), began)
	return true
}

func (e *Engine) passIn(m *Message, waits bool) bool {
	p, data := e.nearby(m.Peer), m.bytes()
	if p == nil || p.early[tagged].count > 0 || p.inbound.kind != 0 || len(data) > e.Passed {
		return false
	}
	began := e.journal.Begin(len(data))
	header, size := p.conn.Peek()
	for idlePasses := 1; header == nil && waits && idlePasses <= e.Patience.Spins+yieldsPerClock; idlePasses++ {
		e.pause(idlePasses)
		header, size = p.conn.Peek()
	}
	if header == nil || header.Frame != wire.Eager || header.Record != m.record(operation.Send, header.Seq) || size != len(data) {
		return false
	}
	p.conn.Read(data)
	e.messages, p.owed, p.passedOver = e.messages+1, p.owed+creditFor(size), false
	p.answer()
	e.journal.End(new(m.record(operation.Recv, e.messages)), m.Peer, size, began)
	return true
}
