package tutti_test

import (
	"errors"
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

// A sender that is out of credit reads its link for more, and what it finds there may end a step of its collective.
func TestARankWakesForWhatItReadWhileLookingForCredit(t *testing.T) {
	const sends, late, prompt = 6000, 60 * time.Millisecond, 700 * time.Millisecond // more than credit and ring hold
	const trials = 4
	ctx, g := bounded(t), layout("aaaa").start(t)
	scatter := func(c *tutti.Comm) error { return c.Do(ctx, tutti.Scatter(floats(1), floats(len(g)), 1)) }
	must(t, g.each(scatter)...) // makes the links
	for range trials {
		var arrived, ended time.Time
		scattered := make(chan struct{})
		must(t, g.each(func(c *tutti.Comm) error {
			messages := make([]tutti.Op, sends)
			switch c.Rank() {
			case 0:
				for i := range messages {
					messages[i] = tutti.Send(floats(1), 1, 0)
				}
				sending := c.Start(ctx, messages...)
				err := scatter(c)
				ended = time.Now()
				close(scattered)
				return errors.Join(err, sending.Wait(ctx))
			case 1:
				for i := range messages {
					messages[i] = tutti.Recv(floats(1), 0, 0)
				}
				time.Sleep(late)
				arrived = time.Now()
				err := scatter(c)
				<-scattered // a receive would wake the sender
				return errors.Join(err, c.Do(ctx, messages...))
			}
			return scatter(c)
		})...)
		if took := ended.Sub(arrived); took > prompt {
			t.Fatalf("Scatter ended %v after its root came", took)
		}
	}
}
