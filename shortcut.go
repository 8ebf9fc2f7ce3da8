package tutti

import (
	"context"
	"time"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Small calls try the engine's short ways first, where making a request would take longer than the call.

// mayExchange reports whether op may try the engine's short way, and with what count. That takes
// only a call that check has passed before, so only the buffers are left to check.
func (op *Op) mayExchange(ranks int) (count int, may bool) {
	dst, src := &op.dst, &op.src
	switch count = src.Length; op.kind {
	case call.Barrier:
		return 0, true
	case call.AllReduce, call.Reduce, call.Broadcast:
		may = dst.Length == count && op.rank < ranks && op.rank >= 0
	case call.AllGather:
		may = dst.Length == count*ranks
	case call.ReduceScatter:
		count, may = dst.Length, dst.Length*ranks == count
	case call.AllToAll:
		count = src.Length / ranks
		may = dst.Length == src.Length && count*ranks == src.Length
	}
	return count, may && op.reduction < Reduction(reduce.Limit) && op.reduction != Reduction(reduce.ScaledSum) &&
		dst.Type == src.Type && dst.Data != nil && src.Data != nil && dst.Device|src.Device == 0 &&
		(dst.Data == src.Data && op.kind != call.AllToAll && dst.Length == src.Length || !overlap(dst, src))
}

// exchanged returns the call of an op that may try the short way.
func (op *Op) exchanged(count int) call.Call {
	return call.Call{Kind: op.kind, Type: op.src.Type, Op: reduce.Op(op.reduction), Root: int32(op.rank), Count: int64(count)}
}

// pass tries the short way with one message, or one each way, and returns the operations that are left.
func (c *Comm) pass(ctx context.Context, ops []Op, waits bool) []Op {
	var room [2]engine.Message
	var out, in *engine.Message
	for i := range ops {
		op, buffer := &ops[i], &ops[i].src
		switch {
		case op.kind == call.Send && out == nil:
			out = &room[i]
		case op.kind == call.Recv && !op.anySource && in == nil:
			in, buffer = &room[i], &op.dst
		default:
			return ops
		}
		if op.rank < 0 || op.rank >= c.size || op.tag < 0 || buffer.Data == nil || buffer.Device != 0 || !buffer.Valid() {
			return ops
		}
		room[i] = engine.Message{Data: buffer.Data, Count: buffer.Length, Peer: op.rank, Tag: op.tag, Type: buffer.Type}
	}
	if len(ops) == 2 && !c.apart(ops) {
		return ops
	}
	switch sent, received := c.engine.Pass(ctx, out, in, waits); {
	case received, sent && in == nil:
		return nil
	case sent && in == &room[0]:
		return ops[:1]
	case sent:
		return ops[1:]
	}
	return ops
}

func init() { call.StartSmall = (*Comm).startSmall }

// startSmall is Start for a front end, by the short ways alone. It works on op for up to attend, and makes neither a context nor a request
// for one that succeeds promptly. A collective that is late gets both, with a deadline unless timeout is 0. If op has not run, it is for Start.
func (c *Comm) startSmall(op Op, attend, timeout time.Duration) (ran bool, late *Request, cancel context.CancelFunc) {
	if op.kind.Tagged() {
		return c.pass(context.Background(), []Op{op}, attend > 0) == nil, nil, nil
	}
	count, may := op.mayExchange(c.size)
	if !may {
		return false, nil, nil
	}
	made := op.exchanged(count)
	ran = c.engine.StartExchange(&made, op.dst.Data, op.src.Data, attend, func() (context.Context, *engine.Request) {
		late = &Request{comm: c, inner: engine.NewRequest()}
		late.ctx, cancel = call.Cancellable(timeout)
		return late.ctx, late.inner
	})
	return ran, late, cancel
}
