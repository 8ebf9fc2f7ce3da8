package tutti_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// runAsC runs an operation in the way of the C library's tuttiStart.
func runAsC(ctx context.Context, c *tutti.Comm, op tutti.Op, wait time.Duration) error {
	options := communicator.SubmitOptions{Wait: wait, OwnContext: true, Timeout: time.Minute}
	late, err := (*communicator.Communicator)(c).Submit(ctx, operation.Descriptors([]tutti.Op{op}), options)
	if late == nil {
		return err
	}
	defer late.Cancel()
	return late.Wait(ctx)
}

func TestSmallStartsAreRightWhoeverIsLate(t *testing.T) {
	ctx := bounded(t)
	must(t, layout("aaa").start(t).each(func(c *tutti.Comm) error {
		for i := range 1500 {
			if i%101 == c.Rank() {
				time.Sleep(2 * time.Millisecond)
			}
			wait := []time.Duration{0, time.Millisecond, 50 * time.Millisecond}[(i/20+c.Rank())%3]
			got := []int{i + c.Rank(), c.Rank(), -1}
			for _, op := range []tutti.Op{
				tutti.AllReduce(got[:1], got[:1], tutti.Sum), tutti.Broadcast(got[1:2], got[1:2], i%3), tutti.Barrier(),
				tutti.Send([]int{i}, (c.Rank()+1)%3, 0), tutti.Recv(got[2:], (c.Rank()+2)%3, 0),
			} {
				if err := runAsC(ctx, c, op, wait); err != nil {
					return err
				}
			}
			if got[0] != 3*i+3 || got[1] != i%3 || got[2] != i {
				return fmt.Errorf("rank %d got %v in round %d", c.Rank(), got, i)
			}
		}
		return nil
	})...)
}

func TestASmallStartThatNeedNotWaitAllocatesNothing(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	data := []int{7}
	ops := [][2]tutti.Op{
		{tutti.Broadcast(data, data, 0), tutti.Broadcast(data, data, 0)},
		{tutti.Send(data, 1, 0), tutti.Recv(data, 0, 0)},
	}
	round := func() {
		for _, pair := range ops {
			must(t, runAsC(ctx, g[0], pair[0], 0), runAsC(ctx, g[1], pair[1], 0))
		}
	}
	round()
	time.Sleep(20 * time.Millisecond) // so that the engines' own goroutines are at rest
	if made := testing.AllocsPerRun(1000, round); made > 0 && !need.Race {
		t.Errorf("%v allocations in each round", made)
	}
}
