package p2p

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The fast path moves one small tagged message through shared memory, with no Message and no queue. Its frame is an
// ordinary eager one, so the peer may use either path. It may be used only while no message is pending.

// fastPeer returns a rank's peer if a message of that size could take the fast path, and otherwise nil.
func (e *Endpoint) fastPeer(rank, size int) *peer {
	if p := e.peers[rank]; p != nil && p.local && !p.departed && p.broken == nil && size <= e.config.MaxFast {
		return p
	}
	return nil
}

// CanSendFast reports whether SendFast may be called.
func (e *Endpoint) CanSendFast(rank, size int) bool {
	p := e.fastPeer(rank, size)
	return p != nil && roomFor(size) <= p.credit
}

// SendFast sends a message whole, or reports false if the link has no room for it.
func (e *Endpoint) SendFast(send *operation.Message) bool {
	p, data := e.peers[send.Peer], send.Data
	p.control.Record = send.Record
	p.control.Frame = wire.Eager
	if !p.send(&p.control, data) {
		return false
	}
	p.credit -= roomFor(len(data))
	p.released = p.frames
	return true
}

// CanRecvFast reports whether RecvFast may be called. It may not if an earlier message from the rank might match.
func (e *Endpoint) CanRecvFast(rank, size int) bool {
	p := e.fastPeer(rank, size)
	return p != nil && p.unexpected[tagged].count == 0 && p.inbound.kind == 0
}

// RecvFast receives the peer's next frame, if that is an eager message with the right tag, type and count.
// Any other frame is left for Receive. If no frame has come, arrived is false.
func (e *Endpoint) RecvFast(recv *operation.Message) (received, arrived bool) {
	p, data := e.peers[recv.Peer], recv.Data
	header, size := p.conn.Peek()
	if header == nil {
		return false, false
	}
	expected := operation.Call{Kind: operation.Send, Type: recv.Type, Count: recv.Count}
	if header.Frame != wire.Eager || header.Call != expected || header.Digest != recv.Digest || size != len(data) {
		return false, true
	}
	p.conn.Read(data)
	p.owed += roomFor(size)
	p.deferred = false
	p.answer()
	return true, true
}
