package elastic

import (
	"context"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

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
		conn, err := knock(ctx, []string{group.Door()}, group.settings)
		if err != nil {
			return err
		}
		defer conn.Close()
		given, err := awaitTicket(conn, group.settings)
		if err != nil {
			return err
		}
		time.Sleep(5 * silence)
		c, err := tutti.Join(ctx, given.ID, given.Size, given.Rank, group.options...)
		if err == nil {
			c.Abort()
		}
		return err
	}
	for range 10 {
		if err = joinSlowly(); err == nil {
			return
		}
	}
	t.Errorf("turned away ten times, last with %v", err)
}
