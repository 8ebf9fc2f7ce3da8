package engine

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// This file is the fast path for a small message in shared memory, or for one each way. It sends first, and stops at anything
// but a prompt success. Unless it waits, it receives only a message that is there already.

// Exchange tries the fast path for a blocking call on host memory that has not been checked. It returns the operations that are left
// for Submit, which are all of them if any is not valid.
func (e *Engine) Exchange(ctx context.Context, ops []operation.Op) (left []operation.Op) {
	var pair [2]operation.Message
	if len(ops) > len(pair) {
		return ops
	}
	for i := range ops {
		if !ops[i].AsMessage(e.size, &pair[i]) || len(pair[i].Data) > e.maxFastMessage {
			return ops
		}
	}
	if len(ops) == 2 && !operation.Disjoint(ops, e.health.rank) || !e.thread.TryAcquire() {
		return ops
	}
	from, to := 0, len(ops)
	if e.undisturbed() && ctx.Err() == nil {
		from, to = e.messages.runFast(pair[:len(ops)], true)
	}
	e.release()
	return ops[from:to]
}

// runCheckedFast is runFast for one or two operations that have been checked. It returns those that are left.
func (m *messages) runCheckedFast(ops []operation.Checked, waits bool) (left []operation.Checked) {
	var pair [2]operation.Message
	for i := range ops {
		if !ops[i].Kind.PointToPoint() || ops[i].Peer == operation.AnySource {
			return ops
		}
		ops[i].AsMessage(&pair[i])
	}
	from, to := m.runFast(pair[:len(ops)], waits)
	return ops[from:to]
}

// runFast moves one message, or a Send and a Recv. It returns the range of those that are left.
func (m *messages) runFast(list []operation.Message, waits bool) (from, to int) {
	first, last := 0, len(list)-1
	if list[first].Kind == operation.Recv {
		first, last = last, first
	}
	send, recv := &list[first], &list[last]
	switch {
	case send != recv && send.Kind == recv.Kind:
		return 0, len(list)
	case send.Kind == operation.Send && !m.sendFast(send):
		return 0, len(list)
	case recv.Kind == operation.Recv && !m.recvFast(recv, waits):
		return last, last + 1
	}
	return 0, 0
}

func (m *messages) sendFast(send *operation.Message) bool {
	if !m.endpoint.CanSendFast(send.Peer, len(send.Data)) {
		return false
	}
	began := m.requests.recorder.Begin(len(send.Data))
	send.Seq = m.started + 1
	if !m.endpoint.SendFast(send) {
		return false
	}
	m.finishFast(send, began)
	return true
}

func (m *messages) recvFast(recv *operation.Message, waits bool) bool {
	if !m.endpoint.CanRecvFast(recv.Peer, len(recv.Data)) {
		return false
	}
	began := m.requests.recorder.Begin(len(recv.Data))
	received, arrived := m.endpoint.RecvFast(recv)
	for idlePasses := 1; !arrived && waits && idlePasses <= m.thread.BriefWait(); idlePasses++ {
		m.thread.Pause(idlePasses)
		received, arrived = m.endpoint.RecvFast(recv)
	}
	if received {
		m.finishFast(recv, began)
	}
	return received
}

// finishFast numbers and records a message that the fast path has moved.
func (m *messages) finishFast(moved *operation.Message, began recorder.Timestamp) {
	m.started++
	moved.Seq = m.started
	m.requests.recorder.End(&moved.Record, moved.Peer, len(moved.Data), began)
}
