package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
)

// shrinkInBackground returns once the call has its place, as the C library's calls do.
func shrinkInBackground(ctx context.Context, c *tutti.Comm) (wait func() (*tutti.Comm, error)) {
	placed := make(chan struct{})
	options := communicator.CreateOptions{OnPlaced: func() { close(placed) }}
	wait = sync.OnceValues(func() (*tutti.Comm, error) {
		child, err := (*communicator.Communicator)(c).Shrink(ctx, nil, options)
		return (*tutti.Comm)(child), err
	})
	go wait() //nolint:errcheck // the caller gets the same result
	<-placed
	return wait
}

func TestShrinksAtOnceMatchInCallOrder(t *testing.T) {
	ctx := bounded(t)
	must(t, layout("aab").start(t).each(func(c *tutti.Comm) error {
		var waits []func() (*tutti.Comm, error)
		for range 8 {
			waits = append(waits, shrinkInBackground(ctx, c))
		}
		for i, wait := range waits {
			child, err := wait()
			if err != nil {
				return err
			}
			numbers := make([]int32, c.Size())
			err = errors.Join(child.Do(ctx, tutti.AllGather(numbers, []int32{int32(i)})), child.Close())
			if err != nil {
				return err
			}
			if numbers[0] != numbers[1] || numbers[1] != numbers[2] {
				return fmt.Errorf("one child was made of the calls %v", numbers)
			}
		}
		return nil
	})...)
}

func TestAShrinkThatGivesUpInTheQueueFailsOnlyThoseBehindIt(t *testing.T) {
	g, ctx := layout("aa").start(t), bounded(t)
	cancellable, cancel := context.WithCancel(ctx)
	first := shrinkInBackground(ctx, g[0])
	second := shrinkInBackground(cancellable, g[0])
	third := shrinkInBackground(ctx, g[0])
	cancel()
	_, err := second()
	expect(t, err, context.Canceled)

	theirs, err := g[1].Shrink(ctx, nil)
	must(t, err)
	ours, err := first()
	must(t, err)
	children := group{ours, theirs}
	children.mustWork(t)
	must(t, children.each((*tutti.Comm).Close)...)
	_, err = third()
	if err == nil {
		t.Fatal("the third Shrink succeeded, though no peer had called it")
	}
	g.children(t, func(c *tutti.Comm) (*tutti.Comm, error) { return c.Shrink(ctx, nil) }).mustWork(t)
}
