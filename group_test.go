package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// The tests of this package run all ranks in one process. Those in e2e/ use real processes.

func TestMain(m *testing.M) {
	need.DefaultSettings()
	_ = os.Setenv("TUTTI_IFACE", "lo")
	os.Exit(m.Run())
}

// A layout has a letter for each rank's host. Ranks of one host share memory, and the rest use TCP.
type layout string

// overEachTransport runs a test on three ranks: over shared memory, over TCP, and over both.
func overEachTransport(t *testing.T, test func(*testing.T, layout)) {
	for name, l := range map[string]layout{"shm": "aaa", "tcp": "abc", "mixed": "aba"} {
		t.Run(name, func(t *testing.T) { test(t, l) })
	}
}

// bounded returns a context that turns a hang into a failure.
func bounded(t testing.TB) context.Context { return within(t, 2*time.Minute) }

func within(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	t.Cleanup(cancel)
	return ctx
}

func inParallel(n int, f func(i int) error) []error {
	errs := make([]error, n)
	var running sync.WaitGroup
	for i := range n {
		running.Go(func() { errs[i] = f(i) })
	}
	running.Wait()
	return errs
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func newID(t testing.TB, opts ...tutti.Option) tutti.ID {
	t.Helper()
	id, err := tutti.NewID(opts...)
	must(t, err)
	return id
}

// group is every rank of a communicator.
type group []*tutti.Comm

func (l layout) init(ctx context.Context, id tutti.ID, opts ...tutti.Option) (group, error) {
	g := make(group, len(l))
	return g, errors.Join(inParallel(len(l), func(rank int) (err error) {
		// A starved test machine should not pass for a silent rank.
		own := []tutti.Option{tutti.WithHostID("host-" + string(l[rank])), tutti.WithSilenceLimit(20 * time.Second)}
		g[rank], err = tutti.Init(ctx, id, len(l), rank, append(own, opts...)...)
		return err
	})...)
}

func (l layout) start(t testing.TB, opts ...tutti.Option) group {
	t.Helper()
	g, err := l.init(bounded(t), newID(t), opts...)
	must(t, err)
	t.Cleanup(func() { g.each((*tutti.Comm).Close) })
	return g
}

func (g group) each(f func(*tutti.Comm) error) []error {
	return inParallel(len(g), func(rank int) error { return f(g[rank]) })
}

// sum runs an AllReduce of count elements, and checks its result.
func sum(ctx context.Context, c *tutti.Comm, count int) error {
	data := make([]int32, count)
	for i := range data {
		data[i] = int32(i + c.Rank())
	}
	if err := c.Do(ctx, tutti.AllReduce(data, data, tutti.Sum)); err != nil {
		return err
	}
	for i, got := range data {
		if want := int32(c.Size()*i + c.Size()*(c.Size()-1)/2); got != want {
			return fmt.Errorf("rank %d: element %d is %d, want %d", c.Rank(), i, got, want)
		}
	}
	return nil
}

func (g group) mustWork(t testing.TB) {
	t.Helper()
	ctx := bounded(t)
	must(t, g.each(func(c *tutti.Comm) error { return sum(ctx, c, 100) })...)
}

// expect checks that err is target, and that its message has all the words.
func expect(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q is missing from: %v", word, err)
		}
	}
}

func blames(t testing.TB, err error, rank int) *tutti.PeerError {
	t.Helper()
	peer, ok := errors.AsType[*tutti.PeerError](err)
	if !ok || peer.Rank != rank {
		t.Fatalf("got %v, want a PeerError for rank %d", err, rank)
	}
	return peer
}
