package tutti_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func TestClosingWithUnmatchedReceivesLetsPeersFinish(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		named := g[0].Start(ctx, tutti.Recv([]int{0}, 1, 9))
		wildcard := g[0].Start(ctx, tutti.RecvAny([]int{0}, 9, nil))
		must(t, g[0].Do(ctx, tutti.Broadcast([]int{0}, []int{5}, 0), tutti.Send([]int{6}, 1, 0), tutti.Send([]int{6}, 2, 0)))
		expect(t, g[0].Close(), tutti.ErrClosed, "unfinished")
		expect(t, named.Wait(ctx), tutti.ErrClosed, "Recv")
		expect(t, wildcard.Wait(ctx), tutti.ErrClosed)
		must(t, g[0].Close())
		time.Sleep(50 * time.Millisecond) // so that a failure would have spread
		must(t, g[1:].each(func(c *tutti.Comm) error {
			got, other := []int{0, 0, 0}, 3-c.Rank()
			err := c.Do(ctx, tutti.Broadcast(got[:1], nil, 0), tutti.Recv(got[1:2], 0, 0), tutti.Send([]int{7}, other, 0), tutti.Recv(got[2:], other, 0))
			if err == nil && fmt.Sprint(got) != "[5 6 7]" {
				err = fmt.Errorf("rank %d got %v", c.Rank(), got)
			}
			return err
		})...)
	})
}

func TestAPeerThatLeavesDuringCloseFailsNoUnmatchedReceive(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), layout(l+"a").start(t)
		r := g[0].Start(ctx, tutti.Recv([]int{0}, 1, 9))
		closed := make(chan error)
		go func() { closed <- g[0].Close() }()
		for g[0].Do(ctx) == nil { // until its engine refuses work
			time.Sleep(time.Millisecond)
		}
		must(t, g[1].Close())
		expect(t, <-closed, tutti.ErrClosed, "unfinished")
		expect(t, r.Wait(ctx), tutti.ErrClosed, "unfinished")
		time.Sleep(50 * time.Millisecond) // so that a failure would have spread
		must(t, g[2].Do(ctx, tutti.Send([]int{7}, 3, 0)), g[3].Do(ctx, tutti.Recv([]int{0}, 2, 0)))
	})
}

func TestClosingWithAnythingElseUnfinishedFailsThePeers(t *testing.T) {
	ctx, g := bounded(t), layout("aab").start(t)
	g[0].Start(ctx, tutti.Recv([]int{0}, 1, 9))
	g[0].Start(ctx, tutti.Send(make([]byte, 8<<20), 1, 0))
	bystander := g[2].Start(ctx, tutti.Recv([]int{0}, 1, 0))
	expect(t, g[0].Close(), tutti.ErrClosed, "unfinished")
	blames(t, bystander.Wait(ctx), 0)
}
