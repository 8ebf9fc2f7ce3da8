package elastic

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func nothingToCompute(context.Context, *tutti.Comm) error { return nil }

// withSpare returns a full group of one, and what the Open of a spare at its door returns.
func withSpare(t *testing.T) (*Group, <-chan error) {
	brief := tutti.WithSilenceLimit(300 * time.Millisecond)
	group, err := Open(t.Context(), Config{State: new(time.Time), MaxSize: 1}, brief)
	if err != nil {
		t.Fatal(err)
	}
	opened := make(chan error, 1)
	go func() {
		spare, err := Open(t.Context(), Config{State: new(time.Time)}, brief, tutti.WithJoin(group.Door()))
		if err == nil {
			err = spare.Close()
		}
		opened <- err
	}()
	for len(group.door.waiting()) == 0 {
		if len(opened) > 0 {
			t.Fatal(<-opened)
		}
		time.Sleep(time.Millisecond)
	}
	return group, opened
}

func TestFinishTellsASpareThatTheJobIsOver(t *testing.T) {
	group, opened := withSpare(t)
	if err := group.Finish(); err != nil {
		t.Error(err)
	}
	if err := <-opened; !errors.Is(err, ErrJobOver) {
		t.Errorf("the spare got %v", err)
	}
}

func TestASpareGetsTheStateUnlessApplyFailed(t *testing.T) {
	own := errors.New("out of memory")
	group, opened := withSpare(t)
	err := group.Step(t.Context(), func(context.Context, *tutti.Comm) error { return own }, func() error { return nil })
	if spareErr := <-opened; !errors.Is(err, own) || spareErr != nil {
		t.Errorf("compute failed with %v, and the spare got %v", err, spareErr)
	}

	group, opened = withSpare(t)
	err = group.Step(t.Context(), nothingToCompute, func() error { return own })
	if spareErr := <-opened; !errors.Is(err, own) || spareErr == nil || errors.Is(spareErr, ErrJobOver) {
		t.Errorf("apply failed with %v, and the spare got %v", err, spareErr)
	}
}

func TestAPanicInAStepDoesNotEndTheJob(t *testing.T) {
	t.Parallel()
	place := tutti.WithRendezvous("file://" + t.TempDir())
	run := func(apply func() error) error {
		group, err := Open(t.Context(), Config{State: new(time.Time)}, place)
		if err != nil {
			return err
		}
		defer func() { _ = recover() }()
		defer group.Close()
		return group.Step(t.Context(), nothingToCompute, apply)
	}
	succeed := func() error { return nil }
	if err := errors.Join(run(func() error { panic("a bug") }), run(succeed)); err != nil {
		t.Fatal(err)
	}
	if err := run(succeed); !errors.Is(err, ErrJobOver) {
		t.Errorf("after a run that closed, got %v", err)
	}
}

func TestOnlyAProgramThatEndsWellEndsTheJob(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		leave  func(*Group, context.CancelCauseFunc)
		isOver bool
	}{
		"it suspends": {func(g *Group, _ context.CancelCauseFunc) { _ = g.Suspend() }, false},
		"it panics between steps": {func(g *Group, _ context.CancelCauseFunc) {
			defer func() { _ = recover() }()
			defer g.Close()
			panic("a bug")
		}, false},
		"it is interrupted":            {func(_ *Group, cancel context.CancelCauseFunc) { cancel(errors.New("preempted")) }, false},
		"it releases a step's context": {func(_ *Group, cancel context.CancelCauseFunc) { cancel(nil) }, true},
		"it finishes all the same": {func(g *Group, cancel context.CancelCauseFunc) {
			cancel(errors.New("preempted"))
			_ = g.Finish()
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			place := tutti.WithRendezvous("file://" + t.TempDir())
			group, err := Open(t.Context(), Config{State: new(time.Time)}, place)
			if err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			stepErr := group.Step(ctx, nothingToCompute, func() error { return nil })
			c.leave(group, cancel)
			if err := errors.Join(stepErr, group.Close()); err != nil {
				t.Fatal(err)
			}
			next, err := Open(t.Context(), Config{State: new(time.Time)}, place)
			if err == nil {
				err = next.Close()
			}
			if c.isOver && !errors.Is(err, ErrJobOver) || !c.isOver && err != nil {
				t.Errorf("the next process got %v", err)
			}
		})
	}
}
