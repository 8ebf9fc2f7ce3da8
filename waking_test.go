package tutti_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// A sleeping rank is woken only by the peer that it waits for, so it must say when that becomes another.
// If it did not, it would sleep on for a second.
func TestARankWakesForEachOfSeveralLatePeers(t *testing.T) {
	const gap, prompt = 40 * time.Millisecond, 700 * time.Millisecond
	const calls = 12 // more than a root can run ahead
	for name, op := range map[string]func(part, whole []float32) tutti.Op{
		"Reduce":    func(part, _ []float32) tutti.Op { return tutti.Reduce(part, part, tutti.Sum, 0) },
		"Broadcast": func(part, _ []float32) tutti.Op { return tutti.Broadcast(part, part, 0) },
		"Gather":    func(part, whole []float32) tutti.Op { return tutti.Gather(whole, part, 0) },
		"Scatter":   func(part, whole []float32) tutti.Op { return tutti.Scatter(part, whole, 0) },
		"AllReduce": func(part, _ []float32) tutti.Op { return tutti.AllReduce(part, part, tutti.Sum) },
	} {
		for _, l := range []layout{"aaaa", "aaba"} {
			t.Run(fmt.Sprint(name, "/", l), func(t *testing.T) {
				t.Parallel()
				ctx, g := bounded(t), l.start(t)
				for _, n := range []int{1, 1, calls} { // the first makes the links
					arrived, ended := make([]time.Time, len(g)), make([]time.Time, len(g))
					must(t, g.each(func(c *tutti.Comm) (err error) {
						time.Sleep(time.Duration(c.Rank()) * gap)
						arrived[c.Rank()] = time.Now()
						for i := 0; i < n && err == nil; i++ {
							err = c.Do(ctx, op(floats(2), floats(2*len(g))))
						}
						ended[c.Rank()] = time.Now()
						return err
					})...)
					if late := slices.MaxFunc(ended, time.Time.Compare).Sub(slices.MaxFunc(arrived, time.Time.Compare)); late > prompt {
						t.Errorf("%d calls ended %v after the last rank came", n, late)
					}
				}
			})
		}
	}
}
