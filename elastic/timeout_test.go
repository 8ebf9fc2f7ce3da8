package elastic

import (
	"context"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func TestTheAdmissionTimeoutDoublesUpToItsLimitAndThenForgets(t *testing.T) {
	p, now := admissionTimeout{unit: time.Second}, time.Now()
	spend := func(d time.Duration) {
		p.observe(now, now.Add(d))
		now = now.Add(d)
	}
	for _, seconds := range []time.Duration{2, 4, 8, 16, 32, 64, 64} {
		if got := p.at(now); got != seconds*time.Second {
			t.Fatalf("got %v, want %v", got, seconds*time.Second)
		}
		spend(p.at(now))        // an admission that runs out of time
		spend(time.Millisecond) // and the repair after it
	}
	now = now.Add(maxAdmission * time.Second)
	if got := p.at(now); got != 2*time.Second {
		t.Errorf("after a quiet time: got %v, want 2s", got)
	}
	spend(3 * time.Second)
	if got := p.at(now); got != 6*time.Second {
		t.Errorf("after a repair of 3s: got %v, want 6s", got)
	}
}

func TestANewcomerThatIsAlwaysSlowIsAdmittedInTheEnd(t *testing.T) {
	const silence = 100 * time.Millisecond
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	anyState := new(time.Time)
	group, err := Open(ctx, Config{State: anyState, MinSize: 2}, tutti.WithSilenceLimit(silence))
	if err != nil {
		t.Fatal(err)
	}
	stepped := make(chan error)
	go func() {
		stepped <- group.Step(ctx, func(context.Context, *tutti.Comm) error { return nil }, func() error { return nil })
	}()
	defer func() { cancel(); <-stepped }()

	joinSlowly := func() error {
		conn, err := dialDoor(ctx, []string{group.Door()}, group.settings)
		if err != nil {
			return err
		}
		defer conn.Close()
		given, err := awaitAssignment(conn, group.settings, new([]string))
		if err != nil {
			return err
		}
		time.Sleep(5 * silence)
		c, err := tutti.Join(ctx, given.ID, given.Size, given.Rank, group.options()...)
		if err == nil {
			c.Abort()
		}
		return err
	}
	for range 10 {
		err = joinSlowly()
		if err == nil {
			return
		}
	}
	t.Errorf("turned away ten times, last with %v", err)
}
