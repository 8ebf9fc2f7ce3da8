package tutti_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func floats(n int) []float32 { return make([]float32, n) }

func allReduce(n int, r tutti.Reduction) tutti.Op { return tutti.AllReduce(floats(n), floats(n), r) }

// The promise is 2 s. The rest is for a busy machine.
const mismatchLimit = 10 * time.Second

func TestMismatchedCallsFailEveryRankAndShowBoth(t *testing.T) {
	broadcast := func(root int) tutti.Op { return tutti.Broadcast(floats(4), floats(4), root) }
	reduce := func(root int) tutti.Op { return tutti.Reduce(floats(4), floats(4), tutti.Sum, root) }
	gather := func(root int) tutti.Op { return tutti.Gather(floats(8), floats(4), root) }
	for name, c := range map[string]struct {
		ops       func() (first, second tutti.Op)
		words     []string
		onlySends [2]bool
	}{
		"kind":      {ops: func() (_, _ tutti.Op) { return allReduce(4, tutti.Sum), tutti.Barrier() }, words: []string{"AllReduce(4", "Barrier("}},
		"count":     {ops: func() (_, _ tutti.Op) { return allReduce(4, tutti.Sum), allReduce(5, tutti.Sum) }, words: []string{"(4 float32", "(5 float32"}},
		"no count":  {ops: func() (_, _ tutti.Op) { return allReduce(4, tutti.Sum), allReduce(0, tutti.Sum) }, words: []string{"(4 float32", "(0 float32"}},
		"algorithm": {ops: func() (_, _ tutti.Op) { return allReduce(4, tutti.Sum), allReduce(1<<20, tutti.Sum) }, words: []string{"(4 ", "(1048576 "}},
		"reduction": {ops: func() (_, _ tutti.Op) { return allReduce(4, tutti.Sum), allReduce(4, tutti.Max) }, words: []string{"Sum", "Max"}},
		"type": {ops: func() (_, _ tutti.Op) {
			return allReduce(4, tutti.Sum), tutti.AllReduce(make([]int32, 4), make([]int32, 4), tutti.Sum)
		}, words: []string{"float32", "int32"}},
		"staging buffer and link": {ops: func() (_, _ tutti.Op) {
			return allReduce(4, tutti.Sum), tutti.AllToAll(floats(4), floats(4))
		}, words: []string{"AllReduce", "AllToAll"}},
		"per-rank counts": {ops: func() (_, _ tutti.Op) {
			return tutti.AllGatherV(floats(4), floats(1), []int{1, 3}, nil), tutti.AllGatherV(floats(4), floats(2), []int{2, 2}, nil)
		}, words: []string{"per-rank count"}},
		"pair's count": {ops: func() (_, _ tutti.Op) {
			return tutti.GatherV(floats(4), floats(1), []int{1, 3}, nil, 0), tutti.GatherV(nil, floats(2), nil, nil, 0)
		}, words: []string{"(3 float32", "(2 float32"}, onlySends: [2]bool{1: true}},
		"message length": {ops: func() (_, _ tutti.Op) {
			return tutti.Recv(floats(4), 1, 9), tutti.Send(floats(5), 0, 9)
		}, words: []string{"Recv(4 float32, tag 9", "Send(5 float32"}, onlySends: [2]bool{1: true}},
		"long message's type": {ops: func() (_, _ tutti.Op) {
			return tutti.Recv(floats(1<<20), 1, 0), tutti.Send(make([]uint32, 1<<20), 0, 0)
		}, words: []string{"float32", "uint32"}},
		"broadcast, each the other":  {ops: func() (_, _ tutti.Op) { return broadcast(1), broadcast(0) }, words: []string{"root 0", "root 1"}},
		"broadcast, each themselves": {ops: func() (_, _ tutti.Op) { return broadcast(0), broadcast(1) }, onlySends: [2]bool{true, true}},
		"reduce, each the other":     {ops: func() (_, _ tutti.Op) { return reduce(1), reduce(0) }, onlySends: [2]bool{true, true}},
		"reduce, each themselves":    {ops: func() (_, _ tutti.Op) { return reduce(0), reduce(1) }, words: []string{"root 0", "root 1"}},
		"gather, each the other":     {ops: func() (_, _ tutti.Op) { return gather(1), gather(0) }, onlySends: [2]bool{true, true}},
		"gather, each themselves":    {ops: func() (_, _ tutti.Op) { return gather(0), gather(1) }, words: []string{"root 0", "root 1"}},
	} {
		for _, l := range []layout{"aa", "ab"} {
			for _, next := range []string{"a call", "Close"} {
				t.Run(fmt.Sprint(name, "/", l, "/then ", next), func(t *testing.T) {
					t.Parallel()
					g := l.start(t)
					ctx := within(t, mismatchLimit)
					// Both are planned already, so a call that has a fast path takes it.
					must(t, g.each(func(c *tutti.Comm) error { return c.Do(ctx, allReduce(4, tutti.Sum), allReduce(4, tutti.Max)) })...)
					var ops [2]tutti.Op
					ops[0], ops[1] = c.ops()
					errs := g.each(func(comm *tutti.Comm) error { return comm.Do(ctx, ops[comm.Rank()]) })
					later := g.each(func(comm *tutti.Comm) error {
						if next == "Close" {
							return comm.Close()
						}
						return comm.Do(ctx, tutti.Barrier())
					})
					for rank, err := range errs {
						if err == nil && c.onlySends[rank] {
							err = later[rank]
						}
						expect(t, err, tutti.ErrMismatch, c.words...)
					}
				})
			}
		}
	}
}

func TestOneOddRankAmongManyFailsAll(t *testing.T) {
	for _, l := range []layout{"aaaaa", "abcde", "aabbb"} {
		for odd := range len(l) {
			for _, counts := range [][2]int{{3, 1 << 20}, {1 << 20, 3}} {
				t.Run(fmt.Sprint(l, "/", odd, counts), func(t *testing.T) {
					t.Parallel()
					g := l.start(t)
					ctx := within(t, mismatchLimit)
					for _, err := range g.each(func(c *tutti.Comm) error {
						if c.Rank() == odd {
							return sum(ctx, c, counts[0])
						}
						return sum(ctx, c, counts[1])
					}) {
						expect(t, err, tutti.ErrMismatch, fmt.Sprintf("rank %d called AllReduce(%d ", odd, counts[0]))
					}
				})
			}
		}
	}
}

func TestASkippedCallIsNotTakenForTheNext(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx := within(t, mismatchLimit)
		for _, err := range l.start(t).each(func(c *tutti.Comm) (err error) {
			if c.Rank() != 1 {
				err = c.Do(ctx, tutti.Broadcast(floats(4), floats(4), 0))
			}
			return errors.Join(err, sum(ctx, c, 4))
		}) {
			expect(t, err, tutti.ErrMismatch, "Broadcast", "AllReduce")
		}
	})
}

func TestARankThatOnlySendsCannotOutrunAMismatch(t *testing.T) {
	for _, l := range []layout{"aa", "ab", "aaaaaaaaaaaa"} {
		for _, calls := range []int{300, 100_000} {
			g := l.start(t)
			ctx, odd := within(t, mismatchLimit), len(l)/2
			for _, err := range g.each(func(c *tutti.Comm) (err error) {
				if c.Rank() == odd {
					err = c.Do(ctx, tutti.Barrier())
				}
				for i := 0; i < calls && err == nil; i++ {
					err = c.Do(ctx, tutti.Gather(floats(len(l)), floats(1), 1))
				}
				return errors.Join(err, c.Close())
			}) {
				expect(t, err, tutti.ErrMismatch, "Barrier() #1", "Gather(")
			}
		}
	}
}
