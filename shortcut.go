package tutti

import (
	"context"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Small calls try the engine's short ways first, where making a request would take longer than the call.

// mayExchange reports whether op may try the engine's short way, and with what count. That takes
// only a call that check has passed before, so only the buffers are left to check.
func mayExchange(op *operation.Op, ranks int) (count int, may bool) {
	dst, src := &op.Dst, &op.Src
	switch count = src.Length; op.Kind {
	case operation.Barrier:
		return 0, true
	case operation.AllReduce, operation.Reduce, operation.Broadcast:
		may = dst.Length == count && op.Rank < ranks && op.Rank >= 0
	case operation.AllGather:
		may = dst.Length == count*ranks
	case operation.ReduceScatter:
		count, may = dst.Length, dst.Length*ranks == count
	case operation.AllToAll:
		count = src.Length / ranks
		may = dst.Length == src.Length && count*ranks == src.Length
	}
	return count, may && op.Reduction < operation.Reduction(reduce.Limit) && op.Reduction != operation.Reduction(reduce.ScaledSum) &&
		dst.Type == src.Type && dst.Data != nil && src.Data != nil && dst.Device|src.Device == 0 &&
		(dst.Data == src.Data && op.Kind != operation.AllToAll && dst.Length == src.Length || !operation.Overlap(dst, src))
}

// exchanged returns the call of an op that may try the short way.
func exchanged(op *operation.Op, count int) operation.Call {
	return operation.Call{Kind: op.Kind, Type: op.Src.Type, Op: reduce.Op(op.Reduction), Root: int32(op.Rank), Count: int64(count)}
}

// pass tries the short way with one message, or one each way, and returns the operations that are left.
func (c *Comm) pass(ctx context.Context, ops []operation.Op, waits bool) []operation.Op {
	var room [2]engine.Message
	var out, in *engine.Message
	for i := range ops {
		op, buffer := &ops[i], &ops[i].Src
		switch {
		case op.Kind == operation.Send && out == nil:
			out = &room[i]
		case op.Kind == operation.Recv && !op.AnySource && in == nil:
			in, buffer = &room[i], &op.Dst
		default:
			return ops
		}
		if op.Rank < 0 || op.Rank >= c.size || op.Tag < 0 || buffer.Data == nil || buffer.Device != 0 || !buffer.Valid() {
			return ops
		}
		room[i] = engine.Message{Data: buffer.Data, Count: buffer.Length, Peer: op.Rank, Tag: op.Tag, Type: buffer.Type}
	}
	if len(ops) == 2 && !operation.Disjoint(ops, c.rank) {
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

func init() { operation.StartSmall = (*Comm).startSmall }

// startSmall is Start for a front end, by the short ways alone. It works on op for up to attend, and makes neither a context nor a request
// for one that succeeds promptly. A collective that is late gets both, with a deadline unless timeout is 0. If op has not run, it is for Start.
func (c *Comm) startSmall(given Op, attend, timeout time.Duration) (ran bool, late *Request, cancel context.CancelFunc) {
	op := given.op
	if op.Kind.PointToPoint() {
		return c.pass(context.Background(), []operation.Op{op}, attend > 0) == nil, nil, nil
	}
	count, may := mayExchange(&op, c.size)
	if !may {
		return false, nil, nil
	}
	made := exchanged(&op, count)
	ran = c.engine.StartExchange(&made, op.Dst.Data, op.Src.Data, attend, func() (context.Context, *engine.Request) {
		late = &Request{comm: c, inner: engine.NewRequest()}
		late.ctx, cancel = operation.Cancellable(timeout)
		return late.ctx, late.inner
	})
	return ran, late, cancel
}
