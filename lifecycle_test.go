package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func absent(t *testing.T, err error, want ...int) {
	t.Helper()
	if wait, ok := errors.AsType[*tutti.WaitError](err); !ok || !slices.Equal(wait.Absent, want) {
		t.Fatalf("got %v, want a WaitError for ranks %v", err, want)
	}
}

func TestADeadlineNamesTheAbsentAndFailsEveryRank(t *testing.T) {
	for _, l := range []layout{"aaaaa", "abcde", "aabbb"} {
		ctx, g := bounded(t), l.start(t)
		g.mustWork(t)
		must(t, g.each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Barrier()) })...)
		patient := []*tutti.Request{g[1].Start(ctx, tutti.Barrier()), g[3].Start(ctx, tutti.Barrier())}
		err := g[0].Do(within(t, 300*time.Millisecond), tutti.Barrier())
		expect(t, err, context.DeadlineExceeded, "Barrier #3", "rank 2 is on host-")
		absent(t, err, 2, 4)
		for _, request := range patient {
			absent(t, blames(t, request.Wait(ctx), 0), 2, 4)
		}
		blames(t, g[4].Do(ctx, tutti.Barrier()), 0)
		blames(t, g[4].Err(), 0)
	}
}

func TestCancellingAnOperationFailsTheCommunicatorButCancellingAWaitDoesNot(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		governing, cancel := context.WithCancel(ctx)
		defer cancel()
		request := g[0].Start(governing, tutti.Recv(floats(1), 2, 0))
		absent(t, request.Wait(within(t, 10*time.Millisecond)), 2)
		g.mustWork(t)
		cancel()
		expect(t, request.Wait(ctx), context.Canceled, "Recv #1")
		blames(t, g[1].Do(ctx, tutti.Barrier()), 0)
	})
}

func TestAbortFailsWhatIsUnfinishedEverywhere(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		own, peers := g[1].Start(ctx, tutti.Barrier()), g[0].Start(ctx, tutti.Barrier())
		g[1].Abort()
		select {
		case <-own.Done():
		default:
			t.Fatal("Abort returned before its rank's operation ended")
		}
		expect(t, own.Wait(ctx), tutti.ErrAborted)
		expect(t, g[1].Do(ctx, tutti.Barrier()), tutti.ErrAborted)
		if err := blames(t, peers.Wait(ctx), 1); !errors.Is(err, tutti.ErrAborted) || err.Host != "host-"+string(l[1]) || err.Op != "Barrier" || err.Seq != 1 {
			t.Errorf("got %#v", err)
		}
		g[1].Abort()
		must(t, g[1].Close(), g[0].Close(), g[0].Close())
		if g[1].Rank() != 1 || g[1].Size() != 3 {
			t.Error("Rank or Size did not outlast Abort")
		}
	})
}

func TestARankThatClosesFailsOnlyWhatStillNeedsIt(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		data := message(0, 0, 0, 20<<10)
		must(t, g[0].Do(ctx, tutti.Broadcast(data, data, 0)), g[0].Do(ctx, tutti.Send(data, 2, 5)), g[0].Close())
		expect(t, g[0].Do(ctx, tutti.Barrier()), tutti.ErrClosed)
		expect(t, g[0].Err(), tutti.ErrClosed)

		got := [3][]byte{make([]byte, len(data)), make([]byte, len(data)), make([]byte, len(data))}
		must(t, g[1:].each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Broadcast(got[c.Rank()], nil, 0)) })...)
		must(t, g[2].Do(ctx, tutti.Recv(got[0], 0, 5)))
		if !bytes.Equal(bytes.Join(got[:], nil), bytes.Repeat(data, 3)) {
			t.Error("what the closed rank had sent came wrong")
		}
		must(t, g[1:].each(func(c *tutti.Comm) error {
			return c.Do(ctx, tutti.Send(data, 3-c.Rank(), 0), tutti.Recv(got[c.Rank()], 3-c.Rank(), 0))
		})...)
		for _, err := range g[1:].each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Barrier()) }) {
			expect(t, blames(t, err, 0), tutti.ErrClosed)
		}
	})
}

func TestCloseEndsItsOwnStuckOperationsAndSaysSo(t *testing.T) {
	ctx, g := bounded(t), layout("ab").start(t)
	stuck := g[0].Start(ctx, tutti.Recv(floats(1), 1, 0))
	expect(t, g[0].Close(), tutti.ErrClosed, "unfinished")
	expect(t, stuck.Wait(ctx), tutti.ErrClosed)
}

// The race detector sees any access by the library after the overwriting has begun.
func TestBuffersComeBackWhenAnOperationFails(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		for delay := range 5 {
			ctx, g := bounded(t), l.start(t)
			timer := time.AfterFunc(time.Duration(delay)*3*time.Millisecond, g[delay%3].Abort)
			defer timer.Stop()
			buffers := make([][]byte, len(g))
			g.each(func(c *tutti.Comm) (err error) {
				all := make([]byte, 3<<20)
				x, in, out := all[:1<<20], all[1<<20:2<<20], all[2<<20:]
				for err == nil {
					err = c.Do(ctx, tutti.AllReduce(x, x, tutti.Sum), tutti.Send(out, (c.Rank()+1)%3, 0), tutti.Recv(in, (c.Rank()+2)%3, 0))
				}
				copy(all, bytes.Repeat([]byte{7}, len(all)))
				buffers[c.Rank()] = all
				return nil
			})
			g.each((*tutti.Comm).Close)
			if all := bytes.Join(buffers, nil); bytes.Count(all, []byte{7}) != len(all) {
				t.Fatal("a buffer was written after its operation had ended")
			}
		}
	})
}

func TestEachRankIsToldWhomItWasWaitingForItself(t *testing.T) {
	g := layout("aabb").start(t)
	ctx := within(t, 200*time.Millisecond)
	for rank, err := range g[:2].each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Recv(floats(1), 2+c.Rank(), 0)) }) {
		if _, second := errors.AsType[*tutti.PeerError](err); second { // it heard of the other's before its own timer fired
			rank = 1 - rank
		}
		absent(t, err, 2+rank)
	}
}

func TestARequestKeepsItsError(t *testing.T) {
	ctx, g := bounded(t), layout("ab").start(t)
	governing, cancel := context.WithCancel(ctx)
	request := g[1].Start(governing, tutti.Recv(floats(1), 0, 0))
	expect(t, g[0].Do(within(t, time.Millisecond), tutti.Barrier()), context.DeadlineExceeded)
	blames(t, request.Wait(ctx), 0)
	cancel()
	blames(t, request.Wait(ctx), 0)
}

func TestARankThatIsBusyInTheBackgroundStillLetsAPeerClose(t *testing.T) {
	ctx, g := bounded(t), layout("ab").start(t, tutti.WithSilenceLimit(5*time.Second))
	must(t, g[1].Do(ctx, tutti.Send(floats(2), 0, 0)))
	start := func() *tutti.Request {
		return g[0].Start(ctx, tutti.Send(floats(1<<18), 0, 0), tutti.Recv(floats(1<<18), 0, 0))
	}
	pipeline := []*tutti.Request{start(), start(), start(), start()}
	closed := make(chan error, 1)
	go func() { closed <- g[1].Close() }()
	for len(closed) == 0 {
		must(t, pipeline[0].Wait(ctx))
		pipeline = append(pipeline[1:], start())
	}
	must(t, <-closed, g[0].Do(ctx, tutti.Recv(floats(2), 1, 0)))
}

func TestErrShowsAFailureAsSoonAsACallHasEndedForIt(t *testing.T) {
	for i := range 40 {
		ctx, g := bounded(t), layout("ab").start(t)
		go g[0].Abort()
		var err error
		if i%2 == 0 {
			_, err = g[1].Agree(ctx, true)
		} else {
			_, err = g[1].Shrink(ctx, nil)
		}
		if g[1].Err() == nil {
			t.Fatalf("the call ended with %v, and the communicator seems to work", err)
		}
	}
}

// Without the child it would repair the parent, find that the others had closed that, and go on alone.
func TestARankGetsTheChildThatOthersHaveThoughItHasFailedAndTheContextEnded(t *testing.T) {
	g := layout("ab").start(t, tutti.WithTransports("tcp"))
	// A full pipe holds rank 1 where it logs that the child is ready.
	logged, log, err := os.Pipe()
	must(t, err, log.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
	_, _ = log.Write(make([]byte, 4<<20))
	must(t, log.SetWriteDeadline(time.Time{}))
	defer func(stderr *os.File) { os.Stderr, _, _ = stderr, log.Close(), logged.Close() }(os.Stderr)
	os.Stderr = log

	ctx, cancel := context.WithCancel(bounded(t))
	defer cancel()
	must(t, g.each(func(c *tutti.Comm) error {
		if c.Rank() == 1 {
			child, err := c.Shrink(ctx, nil, tutti.WithLogLevel(slog.LevelInfo))
			if err == nil {
				err = child.Close()
			}
			return err
		}
		child, err := c.Shrink(bounded(t), nil)
		if err == nil {
			child.Abort()
		}
		cancel()
		go func() { _, _ = io.Copy(io.Discard, logged) }()
		return err
	})...)
}
