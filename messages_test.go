package tutti_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/tutti-ccl/tutti"
)

// message returns contents that differ between any two messages of a test.
func message(from, to, number, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(from), byte(to), byte(number), byte(number >> 8)}).Read(b)
	return b
}

func TestMessagesMatchByPeerAndTagInAnyOrder(t *testing.T) {
	sizes := []int{0, 1, 100, 4 << 10, 70 << 10, 1<<20 + 1, 3, 600 << 10}
	const tags = 4 // so each has two messages, which must stay in order
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx := bounded(t)
		must(t, l.start(t).each(func(c *tutti.Comm) error {
			var sends []tutti.Op
			for to := range c.Size() { // itself too
				for i, size := range sizes {
					sends = append(sends, tutti.Send(message(c.Rank(), to, i, size), to, i%tags))
				}
			}
			sending := c.Start(ctx, sends...)
			for from := range c.Size() {
				if err := sum(ctx, c, 1000); err != nil {
					return err
				}
				for _, i := range []int{3, 2, 6, 7, 1, 0, 4, 5} {
					got := make([]byte, sizes[i])
					if err := c.Do(ctx, tutti.Recv(got, from, i%tags)); err != nil {
						return err
					}
					if !bytes.Equal(got, message(from, c.Rank(), i, sizes[i])) {
						return fmt.Errorf("message %d from rank %d to %d is wrong", i, from, c.Rank())
					}
				}
			}
			return sending.Wait(ctx)
		})...)
	})
}

func TestAFloodOfUnwantedMessagesBlocksNothingElse(t *testing.T) {
	const messages, size = 2000, 3000 // more than a receiver keeps room for
	for _, l := range []layout{"aa", "ab"} {
		ctx, g := bounded(t), l.start(t)
		var flood []tutti.Op
		for i := range messages {
			flood = append(flood, tutti.Send(message(0, 1, i, size), 1, 0))
		}
		flooding := g[0].Start(ctx, flood...)
		g.mustWork(t)
		last := g[0].Start(ctx, tutti.Send([]int{7}, 1, 1))
		must(t, g[1].Do(ctx, tutti.Recv([]int{0}, 0, 1)), last.Wait(ctx))
		got := make([]byte, size)
		for i := range messages {
			must(t, g[1].Do(ctx, tutti.Recv(got, 0, 0)))
			if !bytes.Equal(got, message(0, 1, i, size)) {
				t.Fatalf("%s: message %d is wrong", l, i)
			}
		}
		must(t, flooding.Wait(ctx))
	}
}

func TestGoroutinesShareACommunicator(t *testing.T) {
	const talkers, rounds = 4, 100
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx := bounded(t)
		must(t, l.start(t).each(func(c *tutti.Comm) error {
			right, left := (c.Rank()+1)%c.Size(), (c.Rank()+c.Size()-1)%c.Size()
			return errors.Join(inParallel(talkers+1, func(tag int) (err error) {
				for round := 0; round < rounds && err == nil; round++ {
					if tag == talkers {
						err = sum(ctx, c, 3)
						continue
					}
					got := make([]byte, round*round)
					err = c.Do(ctx, tutti.Recv(got, left, tag), tutti.Send(message(c.Rank(), tag, round, len(got)), right, tag))
					if err == nil && !bytes.Equal(got, message(left, tag, round, len(got))) {
						err = fmt.Errorf("tag %d, round %d is wrong", tag, round)
					}
				}
				return err
			})...)
		})...)
	})
}

func TestCollectivesRunInTheOrderIssued(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx := bounded(t)
		must(t, l.start(t).each(func(c *tutti.Comm) error {
			for range 50 {
				x := []int{c.Rank()}
				first := c.Start(ctx, tutti.AllReduce(x, x, tutti.Max), tutti.AllReduce(x, x, tutti.Sum))
				if err := errors.Join(c.Do(ctx, tutti.AllReduce(x, x, tutti.Prod)), first.Wait(ctx)); err != nil {
					return err
				}
				if x[0] != 6*6*6 {
					return fmt.Errorf("got %d", x[0])
				}
			}
			return nil
		})...)
	})
}

func TestCommunicatorsProgressAndFailIndependently(t *testing.T) {
	ctx, stuck, other := bounded(t), layout("aab").start(t), layout("aab").start(t)
	waiting := stuck[0].Start(ctx, tutti.Barrier())
	other.mustWork(t)
	stuck[2].Abort()
	expect(t, waiting.Wait(ctx), tutti.ErrAborted)
	other.mustWork(t)
}

func TestALargeUnwantedMessageDoesNotHoldUpASmallOne(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t, tutti.WithSingleCopy(true))
	large := g[0].Start(ctx, tutti.Send(make([]byte, 1<<20), 1, 0))
	must(t, g[0].Do(ctx, tutti.Send([]int{7}, 1, 1)))
	must(t, g[1].Do(ctx, tutti.Recv([]int{0}, 0, 1), tutti.Recv(make([]byte, 1<<20), 0, 0)), large.Wait(ctx))
}
