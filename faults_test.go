package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
)

func (l layout) startFaulty(t *testing.T, silence time.Duration, rules ...fault.Rule) (group, *fault.Set) {
	faults := new(fault.Set)
	must(t, faults.Arm(rules...))
	return l.start(t, tutti.WithFaults(faults), tutti.WithSilenceLimit(silence), tutti.WithLogLevel(slog.LevelError)), faults
}

func TestAThousandFaultsThatLeaveAPathLeaveResultsExact(t *testing.T) {
	for seed, l := range []layout{"ab", "abc", "abab", "abcde"} {
		t.Run(string(l), func(t *testing.T) {
			t.Parallel()
			reset := fault.Reset(fault.TCP).Probability(0.1, uint64(seed))
			g, faults := l.startFaulty(t, 20*time.Second, reset,
				fault.Refuse(fault.TCP).Probability(0.15, uint64(seed)), // a second fault, during the recovery
				fault.Delay(fault.TCP, time.Millisecond).Probability(0.02, 1), fault.Stall(fault.TCP, time.Millisecond).Probability(0.02, 2),
				fault.Delay(fault.Shm, time.Millisecond).Probability(0.02, 3))
			ctx, random := bounded(t), seeded(t)
			for faults.Hits(reset) < 25 || faults.Hits(reset) < 250 && !testing.Short() {
				count := []int{0, 3, 900, 40_000}[random.IntN(4)]
				must(t, trial{collective: collectives[random.IntN(len(collectives))], typ: elementTypes[10], reduction: tutti.Max, count: count}.run(ctx, g, random, 1))
				must(t, g.each(func(c *tutti.Comm) error { return sum(ctx, c, 8*count) })...)
			}
			must(t, g.each((*tutti.Comm).Close)...)
		})
	}
}

func TestASilentConnectionIsReplaced(t *testing.T) {
	// A small message has left its sender's hands by then, and a large one has not.
	for _, size := range []int{8, 3 << 20} {
		g, _ := layout("ab").startFaulty(t, 3*time.Second, fault.Stall(fault.TCP, 0).Rank(0).Nth(1))
		ctx, sent, got := bounded(t), message(0, 1, 0, size), make([]byte, size)
		sending := g[0].Start(ctx, tutti.Send(sent, 1, 0))
		must(t, g[1].Do(ctx, tutti.Recv(got, 0, 0)), sending.Wait(ctx))
		if !bytes.Equal(got, sent) || g[0].Links()[0].Stats.Recoveries == 0 {
			t.Errorf("%d bytes came wrong, or with no recovery: %+v", size, g[0].Links())
		}
	}
}

func TestWhatARankSentBeforeClosingSurvivesAResetAtAnyFrame(t *testing.T) {
	const messages = 6
	for nth := 1; nth <= messages; nth++ {
		g, _ := layout("ab").startFaulty(t, 20*time.Second, fault.Reset(fault.TCP).Nth(nth))
		ctx, got := bounded(t), make([]byte, 50_000)
		for i := range messages {
			must(t, g[0].Do(ctx, tutti.Send(message(0, 1, i, len(got)), 1, 0)))
		}
		must(t, g[0].Close())
		for i := range messages {
			must(t, g[1].Do(ctx, tutti.Recv(got, 0, 0)))
			if !bytes.Equal(got, message(0, 1, i, len(got))) {
				t.Fatalf("message %d is wrong after a reset at frame %d", i, nth)
			}
		}
	}
}

func TestFaultsThatLeaveNoPathAreTypedErrorsOnAllRanks(t *testing.T) {
	t.Setenv("TUTTI_ALGORITHM", "direct") // which takes every link
	for _, c := range []struct {
		l     layout
		rules []fault.Rule
	}{
		{"abc", []fault.Rule{fault.Reset(fault.TCP).Rank(1).Peer(2), fault.Refuse(fault.TCP).Rank(2)}},
		{"aab", []fault.Rule{fault.Reset(fault.Shm).Rank(1)}},
	} {
		ctx := bounded(t)
		g, faults := c.l.startFaulty(t, time.Second)
		g.mustWork(t)
		must(t, faults.Arm(c.rules...))
		for rank, err := range g.each(func(c *tutti.Comm) error { return errors.Join(sum(ctx, c, 100), sum(ctx, c, 100)) }) {
			expect(t, err, err, "cannot be reached")
			if !errors.As(err, new(*tutti.PeerError)) {
				t.Errorf("%v: rank %d got %v", c.rules, rank, err)
			}
		}
	}
}

func TestAHostThatIsRefusedSharedMemoryUsesTCP(t *testing.T) {
	g, _ := layout("aaa").startFaulty(t, 20*time.Second, fault.Refuse(fault.Shm).Rank(2))
	g.mustWork(t)
	if len(g[0].Links()) == 0 {
		t.Error("no link was made")
	}
}

func TestAStallInSharedMemoryLastsUntilItIsDisarmed(t *testing.T) {
	ctx := bounded(t)
	g, faults := layout("aa").startFaulty(t, 20*time.Second, fault.Stall(fault.Shm, 0).Rank(1))
	requests := []*tutti.Request{g[0].Start(ctx, tutti.Barrier()), g[1].Start(ctx, tutti.Barrier())}
	if err := requests[0].Wait(within(t, 100*time.Millisecond)); !errors.As(err, new(*tutti.WaitError)) {
		t.Fatalf("got %v through the stall", err)
	}
	faults.Disarm()
	must(t, requests[0].Wait(ctx), requests[1].Wait(ctx))
}

// lines is a log whose writer asks for statistics, as a handler may.
type lines chan string

func (l lines) Write(line []byte) (int, error) {
	tutti.TotalLinkStats()
	l <- string(line)
	return len(line), nil
}

func TestAFailedCommunicatorLeavesItsLinksAlone(t *testing.T) {
	g := layout("ab").start(t, tutti.WithSilenceLimit(600*time.Millisecond))
	g.mustWork(t)
	expect(t, sum(within(t, 0), g[0], 1), context.DeadlineExceeded)
	blames(t, sum(bounded(t), g[1], 1), 0)
	before := g[1].Links()[0].Stats.Recoveries
	time.Sleep(time.Second)
	if g[1].Links()[0].Stats.Recoveries > before+1 {
		t.Errorf("got %+v", g[1].Links())
	}
}

func TestFaultsFromTheEnvironmentAreObeyedInheritedAndWarnedOf(t *testing.T) {
	logged := make(lines, 100)
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(logged, nil)))
	t.Setenv("TUTTI_FAULTS", fmt.Sprint("tcp.reset rank=0 nth=1 p=1 times=1 seed=", time.Now().UnixNano())) // a text of its own has a count of its own
	ctx, parent, child := bounded(t), layout("ab").start(t), make(group, 2)
	t.Setenv("TUTTI_FAULTS", "")
	must(t, parent.each(func(c *tutti.Comm) (err error) {
		child[c.Rank()], err = c.Shrink(ctx, nil)
		return err
	})...)
	child.mustWork(t)
	must(t, child.each((*tutti.Comm).Close)...)
	for _, words := range []string{"is armed", "is armed", "is armed", "is armed", "injecting a fault"} {
		if line := <-logged; !strings.Contains(line, words) {
			t.Errorf("got %q, want %q", line, words)
		}
	}
	t.Setenv("TUTTI_FAULTS", "tcp.melt")
	_, err := tutti.NewID()
	expect(t, err, tutti.ErrInvalidArgument, "TUTTI_FAULTS", "tcp.melt")
}

func TestALinkClosesOnceAndCountsOnce(t *testing.T) {
	for name, end := range map[string]func(*tutti.Comm){"Close": func(c *tutti.Comm) { _ = c.Close() }, "Abort": (*tutti.Comm).Abort} {
		before, g := tutti.TotalLinkStats(), layout("ab").start(t)
		g.mustWork(t)
		if links := g[0].Links(); len(links) != 1 || links[0].Peer != 1 || links[0].State != "ready" {
			t.Fatalf("got %+v", links)
		}
		for range 2 {
			end(g[0])
			end(g[1])
		}
		orderly := map[string]int{"Close": 1}[name]
		for _, c := range g {
			l := c.Links()[0]
			if s := l.Stats; l.State != "closed" || s.Link.Successes != 1 || s.Unlink.Successes != orderly || s.Unlink.Failures != 1-orderly ||
				s.BytesSent < 400 || s.BytesReceived < 400 || s.Link.Least <= 0 || s.Link.Least != s.Link.Total {
				t.Errorf("after %s: %+v", name, l)
			}
		}
		if after := tutti.TotalLinkStats(); after.Link.Successes != before.Link.Successes+2 || after.Unlink.Failures != before.Unlink.Failures+2-2*orderly {
			t.Errorf("%s took the process from %+v to %+v", name, before, after)
		}
	}
}
