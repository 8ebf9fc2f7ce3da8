package link

import (
	"context"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const testLimit = 30 * time.Second

// job is some ranks that share a loopback port.
type job struct {
	port       *socket.Port
	address    netip.AddrPort
	sets       []*Set
	beforeDial func(ctx context.Context)
	dials      atomic.Int32

	mu    sync.Mutex
	ready map[[2]int][]transport.Conn // by rank and peer
}

func routeTo(rank int) wire.Route { return wire.Route{Purpose: wire.Link, Rank: int32(rank)} }

func newJob(t *testing.T, ranks int, limit time.Duration) *job {
	p, err := socket.OpenAt("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	j := &job{port: p, address: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), p.Number()), ready: make(map[[2]int][]transport.Conn)}
	for rank := range ranks {
		j.sets = append(j.sets, NewSet(Config{
			Rank: rank, Limit: func() time.Duration { return limit }, Stall: min(limit/2, time.Minute),
			Log: slog.New(slog.DiscardHandler), Wake: func(int) {}, Halted: func() bool { return false },
			Allowed: func(int) kind.Set { return kind.SetOf(kind.TCP) },
			Dial: func(ctx context.Context, peer int) (net.Conn, error) {
				j.dials.Add(1)
				if j.beforeDial != nil {
					j.beforeDial(ctx)
				}
				return socket.Dial(ctx, []netip.AddrPort{j.address}, socket.Target{Route: routeTo(peer), From: rank})
			},
			Ready: func(peer int, conn transport.Conn) {
				j.mu.Lock()
				defer j.mu.Unlock()
				j.ready[[2]int{rank, peer}] = append(j.ready[[2]int{rank, peer}], conn)
			},
		}))
		j.listen(rank)
	}
	return j
}

func (j *job) listen(rank int) {
	set := j.sets[rank]
	j.port.Handle(routeTo(rank), wire.Secret{}, func(conn net.Conn, hello wire.Hello) { set.Accept(int(hello.From), conn) })
}

func (j *job) close() {
	j.port.Close()
	for _, set := range j.sets {
		set.Close()
	}
}

func (j *job) build(t *testing.T, rank int, peers ...int) {
	t.Helper()
	if failures := j.sets[rank].Build(peers); len(failures) > 0 {
		t.Errorf("rank %d: %v", rank, failures)
	}
}

// expectLink checks that each of two ranks was given one link, and that they are ends of the same one.
func (j *job) expectLink(t *testing.T, a, b int) {
	t.Helper()
	j.mu.Lock()
	defer j.mu.Unlock()
	from, to := j.ready[[2]int{a, b}], j.ready[[2]int{b, a}]
	if len(from) != 1 || len(to) != 1 {
		t.Fatalf("ranks %d and %d were given %d and %d links to each other", a, b, len(from), len(to))
	}
	from[0].Send(new(wire.Header), nil)
	for began := time.Now(); time.Since(began) < testLimit && to[0].Err() == nil; from[0].Flush() {
		if header, _ := to[0].Peek(); header != nil {
			return
		}
	}
	t.Fatalf("nothing went from rank %d to rank %d: %v", a, b, to[0].Err())
}

// together holds every dial back until that many have begun.
func together(dials int32) func(context.Context) {
	var begun atomic.Int32
	all := make(chan struct{})
	return func(ctx context.Context) {
		if begun.Add(1) == dials {
			close(all)
		}
		select {
		case <-all:
		case <-ctx.Done():
		}
	}
}

func TestBatchSkipsLinksThatAreUp(t *testing.T) {
	j := newJob(t, 3, testLimit)
	defer j.close()
	j.build(t, 0, 1, 1)
	j.build(t, 0, 1, 2)
	j.build(t, 1, 0)
	j.build(t, 2, 0)
	if dials := j.dials.Load(); dials != 2 {
		t.Errorf("two links took %d dials", dials)
	}
	j.expectLink(t, 0, 1)
	j.expectLink(t, 0, 2)
}

func TestBatchStartsAllLinksAtOnceUnderOneDeadline(t *testing.T) {
	j := newJob(t, 6, testLimit)
	defer j.close()
	j.beforeDial = together(5)
	j.build(t, 0, 1, 2, 3, 4, 5)
	for _, l := range j.sets[0].all() {
		if l.began != j.sets[0].links[1].began || l.Info().Retries > 0 {
			t.Errorf("the link to rank %d has a deadline of its own, or waited for another", l.peer)
		}
	}
}

func TestEachPairGetsOneLinkWhenAllDialAtOnce(t *testing.T) {
	for round := range 100 {
		j := newJob(t, 3, testLimit)
		if round%2 == 0 { // otherwise chance decides which dials cross
			j.beforeDial = together(6)
		}
		var batches sync.WaitGroup
		for rank := range 6 { // two batches each
			batches.Go(func() { j.build(t, rank%3, (rank+1)%3, (rank+2)%3) })
		}
		batches.Wait()
		for rank := range 3 {
			j.expectLink(t, rank, (rank+1)%3)
			for _, l := range j.sets[rank].all() {
				if info := l.Info(); info.Retries+info.Recoveries > 0 {
					t.Errorf("round %d: rank %d took crossed dials for trouble: %+v", round, rank, info)
				}
			}
		}
		j.close()
	}
}

func TestFailureNamesTheAddressesTried(t *testing.T) {
	j := newJob(t, 6, time.Second)
	defer j.close()
	behaviours := map[int]func(net.Conn){
		2: func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }, // never answers
		3: func(net.Conn) {},                                        // hangs up
		4: func(conn net.Conn) { _, _ = wire.Read(conn, new(request)), wire.Write(conn, new(answer)) },
	}
	for rank, behave := range behaviours {
		j.port.Handle(routeTo(rank), wire.Secret{}, func(conn net.Conn, _ wire.Hello) { behave(conn); _ = conn.Close() })
	}
	j.port.Unhandle(routeTo(1))
	failures := j.sets[0].Build([]int{1, 2, 3, 4, 5})
	if failed := slices.Sorted(maps.Keys(failures)); !slices.Equal(failed, []int{1, 2, 3, 4}) {
		t.Errorf("got %v, want all but rank 5 to fail", failures)
	}
	for peer, err := range failures {
		if !strings.HasPrefix(err.Error(), "tried "+j.address.String()) {
			t.Errorf("rank %d: %q does not name %v", peer, err, j.address)
		}
	}
}

// serve plays the user of both ends of a link until a condition holds.
func serve(t *testing.T, ends [2]*Link, until func() bool) {
	t.Helper()
	for began := time.Now(); !until(); time.Sleep(time.Millisecond) {
		if time.Since(began) > testLimit {
			t.Fatalf("the links are still %+v and %+v", ends[0].Info(), ends[1].Info())
		}
		for _, l := range ends {
			if header, _ := l.Peek(); header != nil {
				l.Read(nil)
			}
			l.Flush()
		}
	}
}

func TestAnIdleLinkIsNotWatchedButAStallAfterIdlenessIsFound(t *testing.T) {
	j := newJob(t, 2, time.Second)
	defer j.close()
	j.build(t, 0, 1)
	j.build(t, 1, 0)
	ends := [2]*Link{j.sets[0].all()[0], j.sets[1].all()[0]}
	idle := func() bool {
		return !slices.ContainsFunc(j.sets, func(s *Set) bool {
			s.watchdog.mu.Lock()
			defer s.watchdog.mu.Unlock()
			return s.watchdog.running
		})
	}
	ends[0].Send(new(wire.Header), nil)
	serve(t, ends, idle)

	before := ends[0].Info().Recoveries
	ends[0].Send(new(wire.Header), nil)
	onlySender := [2]*Link{ends[0], ends[0]}
	serve(t, onlySender, func() bool { return ends[0].Info().Recoveries > before })
	serve(t, ends, idle)
}
