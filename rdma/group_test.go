package rdma_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// group is all the ranks of a communicator, in this process.
type group []*tutti.Comm

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func (g group) each(f func(rank int, c *tutti.Comm) error) []error {
	errs := make([]error, len(g))
	var running sync.WaitGroup
	for rank, c := range g {
		running.Go(func() { errs[rank] = f(rank, c) })
	}
	running.Wait()
	return errs
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 7*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// derive returns the communicators that a call gives some ranks.
func derive(t testing.TB, ranks int, call func(rank int) (*tutti.Comm, error)) group {
	g := make(group, ranks)
	must(t, g.each(func(rank int, _ *tutti.Comm) (err error) {
		g[rank], err = call(rank)
		return err
	})...)
	t.Cleanup(func() { g.each(func(_ int, c *tutti.Comm) error { return c.Close() }) })
	return g
}

func values[E any](count int, value func(i int) E) []E {
	list := make([]E, count)
	for i := range list {
		list[i] = value(i)
	}
	return list
}

func (g group) sum(ctx context.Context, count int) []error {
	return g.each(func(rank int, c *tutti.Comm) error {
		data := values(count, func(i int) int { return i * (rank + 1) })
		err := c.Do(ctx, tutti.AllReduce(data, data, tutti.Sum))
		if err == nil && !slices.Equal(data, values(count, func(i int) int { return i * len(g) * (len(g) + 1) / 2 })) {
			return fmt.Errorf("rank %d has a wrong sum", rank)
		}
		return err
	})
}

func (g group) path() string {
	l := g[0].Links()[0]
	return strings.Join(append([]string{l.Transport}, l.Rails...), " ")
}

func (g group) mustTake(t testing.TB, path string) {
	t.Helper()
	for ctx := bounded(t); ; {
		must(t, g.sum(ctx, 100_000)...)
		if g.path() == path {
			return
		}
	}
}

func shareable[E tutti.Element](t testing.TB, length int) []E {
	buffer, err := transfer.Alloc[E](length)
	must(t, err)
	t.Cleanup(func() { must(t, transfer.Free(buffer)) })
	return buffer
}

// copies returns how many times the CPU copies each byte that is sent during a call, at both ends together.
func (g group) copies(during func()) float64 {
	count := func() (copied, sent uint64) {
		for _, c := range g {
			for _, l := range c.Links() {
				copied += l.Stats.BytesCopied
				sent += l.Stats.BytesSent
			}
		}
		return copied, sent
	}
	copiedBefore, sentBefore := count()
	during()
	copied, sent := count()
	return float64(copied-copiedBefore) / float64(sent-sentBefore)
}

// send moves src from rank 0 to rank 1's dst.
func (g group) send(t testing.TB, src, dst []int64) {
	t.Helper()
	for i := range src {
		src[i], dst[i] = int64(i), -1
	}
	ops := []tutti.Op{tutti.Send(src, 1, 0), tutti.Recv(dst, 0, 0)}
	must(t, g[:2].each(func(rank int, c *tutti.Comm) error { return c.Do(bounded(t), ops[rank]) })...)
	if !slices.Equal(src, dst) {
		t.Fatal("the wrong data came")
	}
}

// headersOnly is the most copies that a call may make whose payloads need none.
const headersOnly = 0.01

// mustNotCopyShareableBuffers checks that an end copies a message only if its own buffer is ordinary memory.
func (g group) mustNotCopyShareableBuffers(t *testing.T) {
	const count = 600_001
	sources := [][]int64{shareable[int64](t, count), make([]int64, count)}
	destinations := [][]int64{shareable[int64](t, count), make([]int64, count)}
	for i, src := range sources {
		for j, dst := range destinations {
			got, want := g.copies(func() { g.send(t, src, dst) }), float64(i+j)
			t.Logf("with %d ordinary buffers, each byte is copied %.4f times", i+j, got)
			if got < want-headersOnly || got > want+headersOnly {
				t.Errorf("want %v copies", want)
			}
		}
	}
}
