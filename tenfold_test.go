package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// A backlog is a way to have n operations in progress at once on two ranks. It checks their results.
type backlog struct {
	name string
	n    int // the benchmark's large size
	run  func(ctx context.Context, g group, n int) error
}

var backlogs = []backlog{
	{"reverse tags, sends first", 30_000, func(ctx context.Context, g group, n int) error { return reverseTags(ctx, g, n, 0) }},
	{"reverse tags, receives first", 30_000, func(ctx context.Context, g group, n int) error { return reverseTags(ctx, g, n, 1) }},
	{"reverse tags, one Do", 30_000, reverseTagsInOneDo},
	{"reverse tags, one Recv at a time", 30_000, reverseTagsOneAtATime},
	{"queued collectives", 120_000, queuedCollectives},
	{"queued collectives, one Do", 120_000, collectivesInOneDo},
	{"queued messages", 120_000, queuedMessages},
	{"any source, sends first", 30_000, func(ctx context.Context, g group, n int) error { return anySource(ctx, g, n, 0) }},
	{"any source, receives first", 30_000, func(ctx context.Context, g group, n int) error { return anySource(ctx, g, n, 1) }},
	{"queued receives, slow sender", 30_000, slowSender},
	{"cancelled", 120_000, cancelled},
	{"aborted by the peer", 120_000, aborted},
}

// messages returns the sends of rank 0, and rank 1's receives in the reverse order. Check compares what they carried.
func messages(n int) (ops [2][]tutti.Op, check func() error) {
	sent, received := make([]int64, n), make([]int64, n)
	ops = [2][]tutti.Op{make([]tutti.Op, n), make([]tutti.Op, n)}
	for tag := range n {
		sent[tag] = int64(tag + 1)
		ops[0][tag] = tutti.Send(sent[tag:][:1], 1, tag)
		ops[1][n-1-tag] = tutti.Recv(received[tag:][:1], 0, tag)
	}
	return ops, func() error {
		if !slices.Equal(sent, received) {
			return errors.New("a message went to the wrong receive")
		}
		return nil
	}
}

func startEach(ctx context.Context, c *tutti.Comm, n int, op func(i int) tutti.Op) []*tutti.Request {
	requests := make([]*tutti.Request, n)
	for i := range requests {
		requests[i] = c.Start(ctx, op(i))
	}
	return requests
}

func waitForAll(ctx context.Context, requests ...[]*tutti.Request) error {
	for _, r := range slices.Concat(requests...) {
		if err := r.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// crossMessages returns when each rank has had a message that the other sent after all its earlier ones.
func crossMessages(ctx context.Context, g group) error {
	const tag = 1 << 30
	return errors.Join(g.each(func(c *tutti.Comm) error {
		return c.Do(ctx, tutti.Send([]byte{0}, 1-c.Rank(), tag), tutti.Recv([]byte{0}, 1-c.Rank(), tag))
	})...)
}

func reverseTags(ctx context.Context, g group, n, first int) error {
	ops, check := messages(n)
	earlier := startEach(ctx, g[first], n, func(i int) tutti.Op { return ops[first][i] })
	if err := crossMessages(ctx, g); err != nil {
		return err
	}
	later := startEach(ctx, g[1-first], n, func(i int) tutti.Op { return ops[1-first][i] })
	return errors.Join(waitForAll(ctx, earlier, later), check())
}

func reverseTagsInOneDo(ctx context.Context, g group, n int) error {
	ops, check := messages(n)
	errs := g.each(func(c *tutti.Comm) error { return c.Do(ctx, ops[c.Rank()]...) })
	return errors.Join(errors.Join(errs...), check())
}

func reverseTagsOneAtATime(ctx context.Context, g group, n int) error {
	ops, check := messages(n)
	sends := g[0].Start(ctx, ops[0]...)
	for _, recv := range ops[1] {
		if err := g[1].Do(ctx, recv); err != nil {
			return err
		}
	}
	return errors.Join(sends.Wait(ctx), check())
}

// sums returns the operation i of a rank, which adds up i. Check compares the results.
func sums(n int) (op func(rank, i int) tutti.Op, check func() error) {
	data := [2][]int64{make([]int64, n), make([]int64, n)}
	op = func(rank, i int) tutti.Op {
		data[rank][i] = int64(i)
		return tutti.AllReduce(data[rank][i:][:1], data[rank][i:][:1], tutti.Sum)
	}
	return op, func() error {
		for i := range n {
			if data[0][i] != int64(2*i) || data[1][i] != int64(2*i) {
				return fmt.Errorf("sum %d is %d and %d", i, data[0][i], data[1][i])
			}
		}
		return nil
	}
}

func queuedCollectives(ctx context.Context, g group, n int) error {
	op, check := sums(n)
	earlier := startEach(ctx, g[0], n, func(i int) tutti.Op { return op(0, i) })
	later := startEach(ctx, g[1], n, func(i int) tutti.Op { return op(1, i) })
	return errors.Join(waitForAll(ctx, earlier, later), check())
}

func collectivesInOneDo(ctx context.Context, g group, n int) error {
	op, check := sums(n)
	errs := g.each(func(c *tutti.Comm) error {
		ops := make([]tutti.Op, n)
		for i := range ops {
			ops[i] = op(c.Rank(), i)
		}
		return c.Do(ctx, ops...)
	})
	return errors.Join(errors.Join(errs...), check())
}

// inOrder checks that receive i got the value i.
func inOrder(received []int) error {
	for i, got := range received {
		if got != i {
			return fmt.Errorf("receive %d got message %d", i, got)
		}
	}
	return nil
}

func queuedMessages(ctx context.Context, g group, n int) error {
	received := make([]int, n)
	sends := startEach(ctx, g[0], n, func(i int) tutti.Op { return tutti.Send([]int{i}, 1, 0) })
	receives := startEach(ctx, g[1], n, func(i int) tutti.Op { return tutti.Recv(received[i:][:1], 0, 0) })
	return errors.Join(waitForAll(ctx, sends, receives), inOrder(received))
}

// anySource gives half of the messages one tag, and each of the rest its own, which are received in reverse. Most receives name no source.
func anySource(ctx context.Context, g group, n, first int) error {
	received := make([]int, n)
	tagOf := func(i int) int { return i % 2 * i }
	ops := [2]func(int) tutti.Op{
		func(i int) tutti.Op { return tutti.Send([]int{i}, 1, tagOf(i)) },
		func(i int) tutti.Op {
			if i%2 == 1 {
				i = n - i
			}
			if i%3 == 0 {
				return tutti.Recv(received[i:][:1], 0, tagOf(i))
			}
			return tutti.RecvAny(received[i:][:1], tagOf(i), nil)
		},
	}
	earlier := startEach(ctx, g[first], n, ops[first])
	if err := crossMessages(ctx, g); err != nil {
		return err
	}
	later := startEach(ctx, g[1-first], n, ops[1-first])
	return errors.Join(waitForAll(ctx, earlier, later), inOrder(received))
}

// slowSender has the receiver fall asleep again and again while its receives are queued.
func slowSender(ctx context.Context, g group, n int) error {
	const burst, pause = 300, 10 * time.Millisecond // longer than a rank yields for, so that it sleeps
	received := make([]int, n)
	receives := startEach(ctx, g[1], n, func(i int) tutti.Op { return tutti.Recv(received[i:][:1], 0, 0) })
	for i := range n {
		if i%burst == 0 {
			time.Sleep(pause)
		}
		if err := g[0].Do(ctx, tutti.Send([]int{i}, 1, 0)); err != nil {
			return err
		}
	}
	return errors.Join(waitForAll(ctx, receives), inOrder(received))
}

// failAll queues receives and collectives on rank 0 that rank 1 never matches, and expects each to fail.
func failAll(ctx, governing context.Context, g group, n int, fail func(), want error) error {
	received := make([]int, n)
	requests := startEach(governing, g[0], n, func(i int) tutti.Op {
		if i%2 == 0 {
			return tutti.Barrier()
		}
		return tutti.Recv(received[i:][:1], 1, i)
	})
	if err := crossMessages(ctx, g); err != nil {
		return err
	}
	fail()
	for i, r := range requests {
		if err := r.Wait(ctx); !errors.Is(err, want) {
			return errors.Join(fmt.Errorf("request %d did not end with %q", i, want.Error()), err)
		}
	}
	return nil
}

func cancelled(ctx context.Context, g group, n int) error {
	governing, cancel := context.WithCancel(ctx)
	defer cancel()
	return failAll(ctx, governing, g, n, cancel, context.Canceled)
}

func aborted(ctx context.Context, g group, n int) error {
	return failAll(ctx, ctx, g, n, g[1].Abort, tutti.ErrAborted)
}

func cpuTime(b testing.TB) time.Duration {
	var usage syscall.Rusage
	must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// cost returns the CPU time that both ranks of a new communicator spend on a backlog. Each size
// starts with no spare memory and ends with a collection, so that both pay for what they allocate.
func (work backlog) cost(b *testing.B, l layout, n int) time.Duration {
	ctx := bounded(b)
	g, err := l.init(ctx, newID(b), tutti.WithLogLevel(8))
	must(b, err)
	defer g.each((*tutti.Comm).Close)
	must(b, crossMessages(ctx, g))
	debug.FreeOSMemory()
	before := cpuTime(b)
	must(b, work.run(ctx, g, n))
	runtime.GC()
	return cpuTime(b) - before
}

// BenchmarkTenfold reports how many times the CPU of a tenth of the work each backlog takes. A cost that is linear gives 10.
func BenchmarkTenfold(b *testing.B) {
	for _, work := range backlogs {
		for i, transport := range []string{"shm", "tcp"} {
			b.Run(work.name+"/"+transport, func(b *testing.B) {
				l := []layout{"aa", "ab"}[i]
				var small, large time.Duration
				for b.Loop() {
					small += work.cost(b, l, work.n/10)
					large += work.cost(b, l, work.n)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(large)/float64(small), "times-the-CPU")
				b.ReportMetric(float64(large)/float64(b.N*work.n), "CPU-ns/operation")
			})
		}
	}
}

// countingContext counts how often it is asked whether it has ended.
type countingContext struct {
	context.Context
	asked atomic.Int64
}

func (c *countingContext) Err() error {
	c.asked.Add(1)
	return c.Context.Err()
}

func TestLargeBacklogsGiveTheRightResults(t *testing.T) {
	const n = 10_000 // more than there is credit for, so that some messages are offered
	for _, work := range backlogs {
		for transport, l := range map[string]layout{"shm": "aa", "tcp": "ab"} {
			t.Run(work.name+"/"+transport, func(t *testing.T) {
				must(t, work.run(bounded(t), l.start(t, tutti.WithLogLevel(8)), n))
			})
		}
	}
}

func TestWorkThatMovesDoesNotKeepAskingTheContextsOfQueuedRequests(t *testing.T) {
	const queued, calls = 5000, 5000
	ctx, g := bounded(t), layout("ab").start(t)
	ending, cancel := context.WithCancel(ctx)
	counting := &countingContext{Context: ending}
	received := make([]int, queued)
	receive := func(i int) tutti.Op { return tutti.Recv(received[i:][:1], 1, i) }
	requests := startEach(counting, g[0], queued/2, receive)
	// A bounded number of the newest are asked in each review, and how many reviews there are depends on the machine.
	startEach(ctx, g[0], queued/2, func(i int) tutti.Op { return receive(queued/2 + i) })
	must(t, collectivesInOneDo(ctx, g, calls))
	before := counting.asked.Load()
	time.Sleep(50 * time.Millisecond) // so that the rank sleeps too
	must(t, collectivesInOneDo(ctx, g, calls))
	if asked := counting.asked.Load() - before; asked > 0 {
		t.Errorf("the contexts of the %d oldest requests were asked %d times", queued/2, asked)
	}
	cancel()
	expect(t, requests[0].Wait(ctx), context.Canceled)
}

func TestAnyOfManyRequestsCanBeCancelled(t *testing.T) {
	const queued = 2000
	for _, chosen := range []int{0, queued / 2, queued - 1} {
		ctx, g := bounded(t), layout("aa").start(t, tutti.WithLogLevel(8))
		own, cancel := context.WithCancel(ctx)
		received := make([]int, queued)
		requests := make([]*tutti.Request, queued)
		for i := range requests {
			governing := ctx
			if i == chosen {
				governing = own
			}
			requests[i] = g[0].Start(governing, tutti.Recv(received[i:][:1], 1, i))
		}
		// The ranks stay busy, so that only a review of the contexts can end this.
		errs := g.each(func(c *tutti.Comm) (err error) {
			for round := 0; err == nil; round++ {
				if round == 5 {
					cancel()
				}
				err = c.Do(ctx, slices.Repeat([]tutti.Op{tutti.Barrier()}, 1000)...)
			}
			return err
		})
		cancel()
		expect(t, errs[0], context.Canceled)
		expect(t, requests[chosen].Wait(ctx), context.Canceled)
	}
}

// The receiver takes messages for which there was no credit, and makes no further call. Their sends must end all the same.
func TestAnOfferedSendEndsOnceItIsReceived(t *testing.T) {
	const n, first = 10_000, 9_000 // there is credit for 8,192
	for transport, l := range map[string]layout{"shm": "aa", "tcp": "ab"} {
		for _, closes := range []bool{false, true} {
			t.Run(fmt.Sprint(transport, ", closes ", closes), func(t *testing.T) {
				ctx, g := bounded(t), l.start(t, tutti.WithLogLevel(8))
				// The sizes lie on both sides of what an offer can carry.
				message := func(tag int) []byte {
					if tag < first {
						return nil
					}
					return slices.Repeat([]byte{byte(tag)}, []int{0, 1, 128, 129}[tag%4])
				}
				sends := startEach(ctx, g[0], n, func(tag int) tutti.Op { return tutti.Send(message(tag), 1, tag) })
				must(t, crossMessages(ctx, g))
				taken := []int{n - 1, n - 2, n - 3, n - 4, first + 3, first, first + 1, first + 2}
				for _, tag := range taken {
					got := make([]byte, len(message(tag)))
					must(t, g[1].Do(ctx, tutti.Recv(got, 0, tag)))
					if !slices.Equal(got, message(tag)) {
						t.Errorf("message %d is %v", tag, got)
					}
				}
				if closes {
					must(t, g[1].Close())
				}
				for _, tag := range taken {
					must(t, sends[tag].Wait(ctx))
				}
				g[0].Abort()
				if sends[first+4].Wait(ctx) == nil {
					t.Error("a send without credit succeeded though it was never received")
				}
			})
		}
	}
}
