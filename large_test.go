package tutti_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// large has enough ranks that votes are tallied, and children meet, in trees.
var large = layout(strings.Repeat("abcd", 9))

func (g group) children(t *testing.T, derive func(*tutti.Comm) (*tutti.Comm, error)) (children group) {
	t.Helper()
	children = slices.Clone(g)
	must(t, inParallel(len(g), func(i int) (err error) {
		children[i], err = derive(g[i])
		return err
	})...)
	t.Cleanup(func() { children.each((*tutti.Comm).Close) })
	return children
}

func lacks(t *testing.T, errs []error, absent ...int) {
	t.Helper()
	for _, err := range errs {
		if wait, ok := errors.AsType[*tutti.WaitError](err); ok {
			if !slices.Equal(wait.Absent, absent) || !errors.Is(err, context.Canceled) {
				t.Errorf("want it cancelled with %v absent, got %v", absent, err)
			}
			return
		}
	}
	t.Errorf("no rank got a WaitError: %v", errs)
}

// untilAllCome returns a context that is cancelled once the whole group is counted.
// At a deadline, those that a busy machine had made late would rightly be absent too.
func (g group) untilAllCome(t *testing.T, count func() int) context.Context {
	ctx, cancel := context.WithCancel(bounded(t))
	go func() {
		defer cancel()
		for ctx.Err() == nil && count() < len(g) {
			time.Sleep(10 * time.Millisecond)
		}
	}()
	return ctx
}

func TestALargeGroupSplitsAndRepairs(t *testing.T) {
	ctx := bounded(t)
	g := large.start(t)
	g.children(t, func(c *tutti.Comm) (*tutti.Comm, error) { return c.Split(ctx, 0, -c.Rank()) }).mustWork(t)

	gone := func(c *tutti.Comm) bool { return c.Rank()%16 == 0 } // the tree nodes and the leader
	for _, c := range g {
		if gone(c) {
			c.Abort()
		}
	}
	repaired := slices.DeleteFunc(slices.Clone(g), gone).children(t, func(c *tutti.Comm) (*tutti.Comm, error) { return c.Repair(ctx) })
	repaired.mustWork(t)
	if repaired[0].Size() != len(g)-3 {
		t.Errorf("%d ranks go on", repaired[0].Size())
	}
}

func TestALargeGroupNamesExactlyTheAbsent(t *testing.T) {
	g := large.start(t)
	absent := []int{16, 21, 35} // a tree node, one of its ranks, and one of another's
	present := slices.DeleteFunc(slices.Clone(g), func(c *tutti.Comm) bool { return slices.Contains(absent, c.Rank()) })
	shrink := func(ctx context.Context) func(*tutti.Comm) error {
		return func(c *tutti.Comm) error {
			_, err := c.Shrink(ctx, nil)
			return err
		}
	}
	lacks(t, present.each(shrink(present.untilAllCome(t, g[0].Gathered))), absent...)

	// The late learn that the attempt failed, and the next one has all.
	ctx := bounded(t)
	for _, rank := range absent {
		if shrink(ctx)(g[rank]) == nil {
			t.Fatalf("rank %d made a communicator alone", rank)
		}
	}
	g.children(t, func(c *tutti.Comm) (*tutti.Comm, error) { return c.Shrink(ctx, nil) }).mustWork(t)

	// Votes travel towards the leader, so the last rank knows of them only by asking.
	voting := present.untilAllCome(t, func() int { return min(g[0].Voters(), present[len(present)-1].Voters()) })
	lacks(t, present.each(func(c *tutti.Comm) error {
		_, err := c.Agree(voting, true)
		return err
	}), absent...)
}
