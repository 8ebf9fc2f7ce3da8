package tutti_test

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestASteadyDoAllocatesNothing(t *testing.T) {
	const calls = 1000
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, g := bounded(t), l.start(t)
		counts := []int{2, 2, 2}
		shared := converted(g, func(*tutti.Comm) []float32 { return shareable[float32](t, 150_000) })
		work := func(calls int) {
			must(t, g.each(func(c *tutti.Comm) error {
				dst, src, own := floats(150_000), floats(150_000), shared[c.Rank()]
				for i := range calls {
					large := 3 + 149_997*(i/10%2*(i%10/9))
					if err := errors.Join(
						c.Do(ctx, tutti.AllReduce(dst[:2], src[:2], tutti.Sum)),
						c.Do(ctx, tutti.AllReduce(dst[:large], src[:large], tutti.Avg)),
						c.Do(ctx, tutti.AllReduce(own[:large], own[:large], tutti.Max)),
						c.Do(ctx, tutti.Broadcast(dst[:9], src[:9], i%3), tutti.Barrier()),
						c.Do(ctx, tutti.AllToAllV(dst, src, counts, nil, counts, nil)),
						c.Do(ctx, tutti.Send(src[:large], (c.Rank()+1)%3, 0), tutti.Recv(dst[:large], (c.Rank()+2)%3, 0)),
					); err != nil {
						return err
					}
				}
				return nil
			})...)
		}
		work(200)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		began := time.Now()
		work(calls)
		runtime.ReadMemStats(&after)
		// The count is the whole process's, and heartbeats allocate a little. So do pools, under the race detector.
		allowed := 200 + uint64(600*time.Since(began).Seconds())
		if made := after.Mallocs - before.Mallocs; made > allowed && !need.Race {
			t.Errorf("%d allocations in %d calls, and %d could be put down to heartbeats", made, 6*calls*len(g), allowed)
		}
	})
}

type holdings struct{ descriptors, goroutines, segments int }

func held(t *testing.T) (h holdings, mappings int) {
	descriptors, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	return holdings{len(descriptors), runtime.NumGoroutine(), bytes.Count(maps, []byte("memfd:tutti"))}, bytes.Count(maps, []byte("\n"))
}

func TestFiveHundredCommunicatorsLeaveNothingBehind(t *testing.T) {
	ctx := bounded(t)
	round := func(i int) {
		g, err := []layout{"aab", "aa", "ab"}[i%3].init(ctx, newID(t))
		must(t, err)
		must(t, g.each(func(c *tutti.Comm) error { return sum(ctx, c, 1000) })...)
		must(t, g.each(func(c *tutti.Comm) error {
			if i%2 == 0 {
				return c.Close()
			}
			request := c.Start(ctx, tutti.Recv(floats(1), 0, 0))
			c.Abort()
			<-request.Done()
			return nil
		})...)
	}
	round(0) // the runtime opens its poller
	before, mappingsBefore := held(t)
	for i := 0; i < 50 || i < 500 && !testing.Short(); i++ {
		round(i)
	}
	// A goroutine that has been waited for may still have to return.
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(time.Millisecond) {
		after, mappings := held(t)
		// The runtime maps memory for its heap and threads as it sees fit.
		if after.descriptors <= before.descriptors && after.goroutines <= before.goroutines && after.segments == 0 && mappings < mappingsBefore+100 {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("held %+v and %d mappings before, and %+v and %d after", before, mappingsBefore, after, mappings)
		}
	}
}
