package elastic_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

var quiet = tutti.WithLogLevel(slog.LevelError)

func open(t *testing.T, config elastic.Config, opts ...tutti.Option) *elastic.Group {
	t.Helper()
	group, err := elastic.Open(t.Context(), config, append(opts, quiet)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = group.Close() })
	return group
}

func TestAMemberThatHangsIsEvictedAndJoinsAgain(t *testing.T) {
	for _, place := range []string{"compute", "apply", "between steps"} {
		t.Run(place, func(t *testing.T) {
			a := startMember(t, elastic.Config{Name: "a"}, barrier, quiet)
			a.sees(t, "a +a -")
			state := new(counter)
			late := open(t, elastic.Config{Name: "b", State: state}, tutti.WithJoin(<-a.door))
			late.SetTimeout(100 * time.Millisecond)
			a.sees(t, "ab +b -")
			hang := sync.OnceFunc(func() { a.sees(t, "a + -b") })
			hangAt := func(here string) {
				if here == place {
					hang()
				}
			}
			for range 2 {
				err := late.Step(t.Context(),
					func(ctx context.Context, c *tutti.Comm) error { hangAt("compute"); return barrier(ctx, c) },
					func() error { hangAt("apply"); return state.apply() })
				if err != nil || state.n != late.Steps() {
					t.Fatalf("%v, with %d of %d steps applied", err, state.n, late.Steps())
				}
				hangAt("between steps")
			}
			a.sees(t, "ab +b -")
		})
	}
}

// The time that a member has spent waiting for a latecomer must not count against it, when it is itself the last to
// come to the repair that follows.
func TestAMemberThatHasWaitedForALatecomerIsNotEvictedWithIt(t *testing.T) {
	const timeout = 2 * time.Second
	a := startMember(t, elastic.Config{Name: "a", MinSize: 2}, barrier, quiet)
	a.sees(t, "a +a -")
	door := tutti.WithJoin(<-a.door)
	state, stepped := new(counter), make(chan error, 1)
	patient := open(t, elastic.Config{Name: "b", State: state}, door)
	patient.SetTimeout(timeout)
	a.sees(t, "ab +b -")
	go func() {
		var err error
		for hasWaited := false; !hasWaited && err == nil; {
			err = patient.Step(t.Context(), func(ctx context.Context, c *tutti.Comm) error {
				if c.Size() == 3 {
					hasWaited = true
					err := barrier(ctx, c)
					time.Sleep(timeout / 4) // It is slow to leave its compute, for two of the watch's checks.
					return err
				}
				return barrier(ctx, c)
			}, state.apply)
		}
		stepped <- err
	}()
	late := open(t, elastic.Config{Name: "c", State: new(counter)}, door)
	late.SetTimeout(timeout)
	a.sees(t, "abc +c -")
	ctx, wake := context.WithCancel(t.Context())
	_ = late.Step(ctx, func(context.Context, *tutti.Comm) error {
		defer wake()
		a.sees(t, "ab + -c")
		return ctx.Err()
	}, func() error { return nil })
	if err := <-stepped; err != nil {
		t.Error(err)
	}
}

func TestAStepFailsIfTheGroupStaysTooSmallForItsTimeout(t *testing.T) {
	state := new(counter)
	group := open(t, elastic.Config{State: state, MinSize: 2})
	group.SetTimeout(50 * time.Millisecond)
	if err := group.Step(t.Context(), barrier, state.apply); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

// streamed is a state whose numbers travel as a message.
type streamed struct {
	counter
	numbers []int
}

func (s *streamed) SendTo(ctx context.Context, c *tutti.Comm, ranks []int) (err error) {
	for _, rank := range ranks {
		err = errors.Join(err, c.Do(ctx, tutti.Send(s.numbers, rank, 0)))
	}
	return err
}

func (s *streamed) ReceiveFrom(ctx context.Context, c *tutti.Comm, rank int) error {
	return c.Do(ctx, tutti.Recv(s.numbers, rank, 0))
}

func TestAStreamedStateArrivesInPlace(t *testing.T) {
	source, place := &streamed{numbers: []int{1, 2, 3}}, make([]int, 3)
	first := open(t, elastic.Config{State: source, MinSize: 2})
	stepped := make(chan error)
	go func() { stepped <- first.Step(t.Context(), barrier, source.apply) }()
	state := &streamed{numbers: place}
	second := open(t, elastic.Config{State: state}, tutti.WithJoin(first.Door()))
	if err := errors.Join(second.Step(t.Context(), barrier, state.apply), <-stepped); err != nil || !slices.Equal(place, source.numbers) {
		t.Errorf("got %v and %v", place, err)
	}
}
