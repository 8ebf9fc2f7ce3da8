package tutti_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// Only a collective that has been planned takes the fast path, so each is repeated.
func TestTheFastPathWorksInPlaceAndWithoutIgnoredBuffers(t *testing.T) {
	ctx := bounded(t)
	must(t, layout("aaa").start(t).each(func(c *tutti.Comm) error {
		rank := c.Rank()
		for i := range 50 {
			gathered, scattered, exchanged := make([]int, 3), []int{i, 2 * i, 3 * i}, []int{rank, rank + 10, rank + 20}
			gathered[rank] = i + rank
			var sum, news []int
			if rank == 1 {
				sum, news = []int{0}, []int{i}
			}
			heard := []int{-1}
			for _, op := range []tutti.Op{
				tutti.AllGather(gathered, gathered[rank:rank+1]),
				tutti.ReduceScatter(scattered[rank:rank+1], scattered, tutti.Sum),
				tutti.AllToAll(exchanged, exchanged),
				tutti.Reduce(sum, []int{i}, tutti.Sum, 1),
				tutti.Broadcast(heard, news, 1),
			} {
				if err := c.Do(ctx, op); err != nil {
					return err
				}
			}
			got := slices.Concat(gathered, scattered[rank:rank+1], exchanged, heard)
			want := []int{i, i + 1, i + 2, 3 * (rank + 1) * i, 10 * rank, 10*rank + 1, 10*rank + 2, i}
			if !slices.Equal(got, want) || rank == 1 && sum[0] != 3*i {
				return fmt.Errorf("rank %d got %v and the sum %v in round %d, want %v", rank, got, sum, i, want)
			}
		}
		return nil
	})...)
}

// A large eager message ends only when it is acknowledged, and by then the receiver's sweeper has stopped its timer.
func TestARankThatHasLongBeenIdleStillAcknowledges(t *testing.T) {
	ctx, g := bounded(t), layout("ab").start(t)
	must(t, g.each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Barrier()) })...)
	data := make([]byte, 128<<10)
	for range 2 {
		time.Sleep(time.Second)
		must(t, g[0].Do(within(t, 2*time.Second), tutti.Send(data, 1, 0)))
	}
}
