package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func TestRecvAnyTakesEverySizeFromEveryRank(t *testing.T) {
	sizes := []int{0, 1, 128, 129, 4 << 10, 70 << 10, 1<<20 + 1, 5 << 20}
	for _, l := range []layout{"aaa", "abc", "aba", "a"} {
		for _, singleCopy := range []bool{false, true} {
			for _, receiverIsLate := range []bool{false, true} {
				ctx, g := bounded(t), l.start(t, tutti.WithSingleCopy(singleCopy))
				for tag, size := range sizes {
					var requests []*tutti.Request
					send := func() {
						for _, c := range g {
							requests = append(requests, c.Start(ctx, tutti.Send(message(c.Rank(), 0, tag, size), 0, tag)))
						}
					}
					if receiverIsLate {
						send()
						g.mustWork(t)
					}
					got, sources := make([][]byte, len(g)), make([]int, len(g))
					for i := range g {
						got[i] = make([]byte, size)
						requests = append(requests, g[0].Start(ctx, tutti.RecvAny(got[i], tag, &sources[i])))
					}
					if !receiverIsLate {
						send()
					}
					for _, r := range requests {
						must(t, r.Wait(ctx))
					}
					for i, source := range sources {
						if !bytes.Equal(got[i], message(source, 0, tag, size)) || slices.Index(sources, source) != i {
							t.Fatalf("%s: message %d of %d bytes is wrong, among those from %v", l, i, size, sources)
						}
					}
				}
			}
		}
	}
}

func TestRecvAnyLinksOnlyToItsSender(t *testing.T) {
	ctx, g := bounded(t), layout("abcd").start(t)
	source := -1
	receiving := g[0].Start(ctx, tutti.RecvAny([]int{0}, 0, &source))
	time.Sleep(50 * time.Millisecond) // so that the receiver sleeps, with no link to wake it
	must(t, g[2].Do(ctx, tutti.Send([]int{7}, 0, 0)), receiving.Wait(ctx))
	if links := g[0].Links(); source != 2 || len(links) != 1 {
		t.Errorf("the source is %d, and the links are %v", source, links)
	}
}

func TestReceivesMatchInTheOrderPosted(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		for _, length := range []int{1, 100_000} {
			for wildcards := range 1 << 4 { // a bit for each receive
				var got [4][]int
				var requests []*tutti.Request
				for i := range got {
					got[i] = make([]int, length)
					op := tutti.Recv(got[i], 1, 3)
					if wildcards>>i&1 != 0 {
						op = tutti.RecvAny(got[i], 3, nil)
					}
					requests = append(requests, g[0].Start(ctx, op))
				}
				for i := range got {
					must(t, g[1].Do(ctx, tutti.Send(slices.Repeat([]int{i}, length), 0, 3)))
				}
				for i, r := range requests {
					must(t, r.Wait(ctx))
					if got[i][length-1] != i {
						t.Fatalf("with wildcards %04b, receive %d got message %d", wildcards, i, got[i][length-1])
					}
				}
			}
		}
	})
}

func TestASmallRecvDoesNotOvertakeARecvAny(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	for range 500 {
		first, second := []int{0}, []int{0}
		must(t, g[1].Do(ctx, tutti.Send([]int{1}, 0, 0)), g[1].Do(ctx, tutti.Send([]int{2}, 0, 0)))
		r := g[0].Start(ctx, tutti.RecvAny(first, 0, nil))
		must(t, g[0].Do(ctx, tutti.Recv(second, 1, 0)), r.Wait(ctx))
		if first[0] != 1 || second[0] != 2 {
			t.Fatalf("got %v and then %v", first, second)
		}
	}
}

func TestRecvAnyKeepsEachSendersOrderAmongCollectives(t *testing.T) {
	const rounds = 300
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx := bounded(t)
		must(t, l.start(t).each(func(c *tutti.Comm) error {
			return errors.Join(inParallel(3, func(part int) (err error) {
				next := make([]int, c.Size())
				for i := 0; i < rounds*c.Size() && err == nil; i++ {
					switch part {
					case 0:
						err = sum(ctx, c, 1+i%7*300)
					case 1:
						err = c.Do(ctx, tutti.Send([]int{c.Rank(), i / c.Size()}, i%c.Size(), 0))
					default:
						got, source := []int{0, 0}, 0
						err = c.Do(ctx, tutti.RecvAny(got, 0, &source))
						if err == nil && (got[0] != source || got[1] != next[source]) {
							err = fmt.Errorf("got %v as message %d from rank %d", got, next[source], source)
						}
						next[source]++
					}
				}
				return err
			})...)
		})...)
	})
}

func TestRecvAnyFailsOnlyOnceAllOthersHaveClosed(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		source := -1
		r := g[0].Start(ctx, tutti.RecvAny([]int{0}, 0, &source))
		must(t, g[1].Close())
		expect(t, r.Wait(within(t, 200*time.Millisecond)), context.DeadlineExceeded)
		must(t, g[2].Do(ctx, tutti.Send([]int{1}, 0, 0), tutti.Send([]int{2}, 0, 1)), g[2].Close(), r.Wait(ctx))
		must(t, g[0].Do(ctx, tutti.RecvAny([]int{0}, 1, &source)))
		err := g[0].Do(ctx, tutti.RecvAny([]int{0}, 0, &source))
		expect(t, err, tutti.ErrClosed)
		blames(t, err, 2)
	})
}

func TestASleepingRankFindsWhatADepartedPeerLeft(t *testing.T) {
	for _, op := range []tutti.Op{tutti.Recv([]int{0}, 1, 0), tutti.RecvAny([]int{0}, 0, nil)} {
		ctx, g := bounded(t), layout("aa").start(t)
		idling := g[0].Start(ctx, tutti.Recv([]int{0}, 0, 1))
		must(t, g[1].Do(ctx, tutti.Send([]int{7}, 0, 0)), g[1].Close())
		time.Sleep(50 * time.Millisecond) // so that the driver sleeps, and knows of the departure
		must(t, g[0].Do(ctx, op), g[0].Do(ctx, tutti.Send([]int{0}, 0, 1)), idling.Wait(ctx))
	}
}

func TestRecvAnyNamesWhoCouldHaveSentByItsDeadline(t *testing.T) {
	g := layout("aab").start(t)
	err := g[1].Do(within(t, 50*time.Millisecond), tutti.RecvAny([]int{0}, 0, nil))
	expect(t, err, context.DeadlineExceeded, "Recv #1 on rank 1", "waiting for ranks [0 2]")
}

func TestRecvAnyChecksItsArgumentsAndItsMessage(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	expect(t, g[0].Do(ctx, tutti.RecvAny([]int{0}, -1, nil)), tutti.ErrInvalidArgument, "negative")
	expect(t, g[0].Do(ctx, tutti.Recv([]int{0}, -1, 0)), tutti.ErrInvalidArgument, "rank -1")
	must(t, g[1].Do(ctx, tutti.Send([]int{1, 2}, 0, 0)))
	expect(t, g[0].Do(ctx, tutti.RecvAny([]int{0}, 0, nil)), tutti.ErrMismatch, "rank 1")
}

func TestAPostedRecvAnyTakesNoCPU(t *testing.T) {
	const wait = 500 * time.Millisecond
	ctx, g := bounded(t), layout("aabc").start(t)
	g.mustWork(t)
	r := g[0].Start(ctx, tutti.RecvAny([]int{0}, 0, nil))
	time.Sleep(50 * time.Millisecond) // so that it has stopped yielding
	before := cpuTime(t)
	time.Sleep(wait)
	if used := cpuTime(t) - before; used > wait/5 {
		t.Errorf("the process used %v of CPU in %v", used, wait)
	}
	must(t, g[3].Do(ctx, tutti.Send([]int{0}, 0, 0)), r.Wait(ctx))
}

func TestReportsShowARecvAnyAndThenItsSender(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	r := g[0].Start(ctx, tutti.RecvAny([]int{0}, 4, nil))
	report := g[0].Report()
	if p := report.Pending[0]; p.Peer != nil || p.Tag != 4 || !strings.HasSuffix(p.Operation, "from any rank") {
		t.Errorf("it is pending as %+v", p)
	}
	if peer := report.History[len(report.History)-2].Args["peer"]; peer != "any" {
		t.Errorf("the trace has the peer %v before a message", peer)
	}
	must(t, g[1].Do(ctx, tutti.Send([]int{0}, 0, 4)), r.Wait(ctx))
	history := g[0].Report().History
	if peer := history[len(history)-2].Args["peer"]; peer != int32(1) {
		t.Errorf("the trace has the peer %v after a message", peer)
	}
}
