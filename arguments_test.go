package tutti_test

import (
	"context"
	"math"
	"testing"

	"github.com/tutti-ccl/tutti"
)

func TestABadArgumentIsRefusedLocallyAndHasNoEffect(t *testing.T) {
	ctx, g, x := bounded(t), layout("aa").start(t), floats(8)
	for range 2 { // so that the bad calls resemble one that has a fast path
		must(t, g.each(func(c *tutti.Comm) error { return c.Do(ctx, allReduce(4, tutti.Sum)) })...)
	}
	bad := map[string]tutti.Op{
		"make an Op":           {},
		"has 3 elements":       tutti.AllReduce(x[:3], x[4:], tutti.Sum),
		"overlap, but":         tutti.AllReduce(x[1:5], x[:4], tutti.Sum),
		"dst is int32":         tutti.AllReduce(tutti.BufferOf(make([]int32, 4)), tutti.BufferOf(x[:4]), tutti.Sum),
		"at address":           tutti.AllReduce(tutti.BufferAt[float32](nil, 4), tutti.BufferOf(x[:4]), tutti.Sum),
		"zero Buffer":          tutti.AllReduce(tutti.Buffer{}, tutti.Buffer{}, tutti.Sum),
		"Xor does not apply":   allReduce(4, tutti.Xor),
		"none does not apply":  allReduce(4, 0),
		"unknown":              allReduce(4, 256+tutti.Sum),
		"not finite":           allReduce(4, tutti.ScaledSum(math.Inf(1))),
		"whole factor":         tutti.AllReduce([]int{1}, []int{1}, tutti.ScaledSum(0.5)),
		"rank 2 is not":        tutti.Broadcast(x, x, 2),
		"rank -1 is not":       tutti.Recv(x, -1, 0),
		"tag -1":               tutti.Send(x, 1, -1),
		"do not divide":        tutti.AllGather(x[:5], floats(2)),
		"1 counts":             tutti.AllGatherV(x, floats(2), []int{2}, nil),
		"does not fit":         tutti.AllGatherV(x, floats(2), []int{2, 2}, []int{0, 7}),
		"blocks 1 and 0":       tutti.AllGatherV(x, floats(2), []int{2, 2}, []int{1, 0}),
		"as in an in-place":    tutti.AllGather(x, x[4:]),
		"of -1 elements":       tutti.ReduceScatterV(floats(2), x, []int{2, -1}, nil, tutti.Sum),
		"an in-place call":     tutti.AllToAllV(x, x, []int{2, 2}, nil, []int{2, 3}, nil),
		"blocks 0 and 1 overl": tutti.ReduceScatterV(x[:2], x, []int{2, 2}, []int{0, 1}, tutti.Sum),
		"-4 elements at addre": tutti.Send(tutti.BufferAt[int8](nil, -4), 1, 0),
	}
	refused := func() {
		for words, op := range bad {
			expect(t, g[0].Do(ctx, op), tutti.ErrInvalidArgument, words)
			expect(t, g[0].Do(ctx, tutti.Barrier(), op), tutti.ErrInvalidArgument, words)
			expect(t, g[0].Start(ctx, op).Wait(ctx), tutti.ErrInvalidArgument, words)
		}
		for _, ops := range [][]tutti.Op{
			{tutti.Recv(x, 1, 0), tutti.AllReduce(floats(8), x, tutti.Sum)},
			{tutti.AllReduce(x, x, tutti.Sum), tutti.Send(x[7:], 1, 0)},
			{tutti.Send(x, 1, 0), tutti.Send(x[1:2], 1, 0), tutti.Recv(x[4:5], 1, 0)},
		} {
			expect(t, g[0].Do(ctx, ops...), tutti.ErrInvalidArgument, "shares a buffer")
		}
		var none context.Context
		expect(t, g[0].Do(none, allReduce(4, tutti.Sum)), tutti.ErrInvalidArgument, "nil")
	}
	refused()
	g.mustWork(t)
	must(t, g[0].Do(ctx), g[0].Close())
	refused() // arguments come before state
}
