package elastic_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// These tests run members in one process. Those in e2e/ kill, stop and cut off real ones.

func TestMain(m *testing.M) {
	need.DefaultSettings()
	_ = os.Setenv("TUTTI_IFACE", "lo")
	_ = os.Setenv("TUTTI_SECRET", "a secret")
	m.Run()
}

// counter is a state that counts the steps applied to it.
type counter struct {
	n         uint64
	unsavable error
}

func (c *counter) apply() error {
	c.n++
	return nil
}

func (c *counter) MarshalBinary() ([]byte, error) {
	return strconv.AppendUint(nil, c.n, 10), c.unsavable
}

func (c *counter) UnmarshalBinary(text []byte) (err error) {
	c.n, err = strconv.ParseUint(string(text), 10, 64)
	return err
}

func barrier(ctx context.Context, c *tutti.Comm) error { return c.Do(ctx, tutti.Barrier()) }

type computeFunc = func(context.Context, *tutti.Comm) error

// testMember is a member that takes steps until it is stopped, or one fails.
type testMember struct {
	door    chan string
	changes chan string
	stop    context.CancelFunc
	result  chan error
}

func startMember(t *testing.T, config elastic.Config, compute computeFunc, opts ...tutti.Option) *testMember {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	p := &testMember{door: make(chan string, 1), changes: make(chan string, 100), stop: stop, result: make(chan error, 1)}
	names := func(members []elastic.Member) (list string) {
		for _, m := range members {
			list += m.Name
		}
		return list
	}
	state, given := config.State.(*counter)
	if !given {
		state = new(counter)
	}
	config.State = state
	config.OnChange = func(c elastic.Change) {
		p.changes <- fmt.Sprintf("%s +%s -%s", names(c.Members), names(c.Joined), names(c.Left))
	}
	go func() {
		defer close(p.result)
		group, err := elastic.Open(ctx, config, opts...)
		if err == nil {
			defer group.Close()
			p.door <- group.Door()
		}
		for err == nil {
			err = group.Step(ctx, compute, state.apply)
			if state.n != group.Steps() {
				t.Errorf("%s has applied %d of %d steps", config.Name, state.n, group.Steps())
			}
			time.Sleep(time.Millisecond)
		}
		p.result <- err
	}()
	t.Cleanup(func() {
		stop()
		<-p.result
		<-p.result // closed once it has left
	})
	return p
}

func (p *testMember) sees(t *testing.T, want string) {
	t.Helper()
	select {
	case got := <-p.changes:
		if got != want {
			t.Fatalf("saw %q, want %q", got, want)
		}
	case err := <-p.result:
		t.Fatalf("got %v, want to see %q", err, want)
	}
}

func (p *testMember) fails(t *testing.T, target error, words string) {
	t.Helper()
	if err := <-p.result; target != nil && !errors.Is(err, target) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %v with %q", err, target, words)
	}
}

func TestSizesAreKeptAndChangesReported(t *testing.T) {
	sized := func(name string) elastic.Config { return elastic.Config{Name: name, MinSize: 2, MaxSize: 3} }
	stepped := make(chan int, 1)
	checked := func(ctx context.Context, c *tutti.Comm) error {
		if c.Size() < 2 || c.Size() > 3 {
			t.Errorf("a step on %d members", c.Size())
		}
		select {
		case stepped <- c.Size():
		default:
		}
		return barrier(ctx, c)
	}
	a := startMember(t, sized("a"), checked)
	a.sees(t, "a +a -")
	b := startMember(t, sized("b"), checked, tutti.WithJoin(<-a.door))
	a.sees(t, "ab +b -")
	b.sees(t, "ab +ab -")
	c := startMember(t, elastic.Config{Name: "c", MinSize: 9}, checked, tutti.WithJoin(<-b.door))
	a.sees(t, "abc +c -")

	spare := startMember(t, sized("d"), checked, tutti.WithJoin(<-c.door))
	for range 50 {
		<-stepped
	}
	b.stop()
	a.sees(t, "ac + -b")
	a.sees(t, "acd +d -")
	spare.sees(t, "acd +acd -")
}

func TestAMemberWhoseComputeFailsLeavesAndTheRestGoOn(t *testing.T) {
	own := errors.New("out of memory")
	a := startMember(t, elastic.Config{Name: "a"}, barrier)
	b := startMember(t, elastic.Config{Name: "b"}, func(context.Context, *tutti.Comm) error { return own }, tutti.WithJoin(<-a.door))
	b.fails(t, own, "")
	for _, change := range []string{"a +a -", "ab +b -", "a + -b"} {
		a.sees(t, change)
	}
}

func TestMismatchedCallsAreNotRetried(t *testing.T) {
	byRank := func(ctx context.Context, c *tutti.Comm) error {
		data := make([]int, 1+c.Rank())
		return c.Do(ctx, tutti.AllReduce(data, data, tutti.Sum))
	}
	a := startMember(t, elastic.Config{}, byRank)
	startMember(t, elastic.Config{}, byRank, tutti.WithJoin(<-a.door)).fails(t, tutti.ErrMismatch, "")
	a.fails(t, tutti.ErrMismatch, "")
}

func TestANewcomerThatCannotJoinIsToldWhyAndDisturbsNoOne(t *testing.T) {
	a := startMember(t, elastic.Config{Name: "a"}, barrier, tutti.WithJob("one"))
	a.sees(t, "a +a -")
	join, brief := tutti.WithJoin(<-a.door), tutti.WithSilenceLimit(300*time.Millisecond)
	startMember(t, elastic.Config{}, barrier, join, brief, tutti.WithSecret("another")).fails(t, nil, "another secret")
	startMember(t, elastic.Config{}, barrier, join, tutti.WithReproducible(true)).fails(t, tutti.ErrInvalidUsage, "TUTTI_REPRODUCIBLE")
	startMember(t, elastic.Config{}, barrier, join, tutti.WithJob("another")).fails(t, tutti.ErrInvalidUsage, "TUTTI_JOB")
	startMember(t, elastic.Config{}, barrier, tutti.WithSecret("")).fails(t, tutti.ErrInvalidUsage, "TUTTI_SECRET")
	startMember(t, elastic.Config{MinSize: 3, MaxSize: 2}, barrier).fails(t, tutti.ErrInvalidArgument, "MaxSize")
	startMember(t, elastic.Config{}, barrier, tutti.WithJoin("nowhere")).fails(t, tutti.ErrInvalidArgument, "TUTTI_JOIN")
	startMember(t, elastic.Config{Name: "b"}, barrier, join)
	a.sees(t, "ab +b -")
}

func TestAStepThatFailsOnOneMemberIsAppliedOnNoneAndComputedAgain(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var attempts atomic.Int64
	a := startMember(t, elastic.Config{MinSize: 2}, func(ctx context.Context, c *tutti.Comm) error {
		if attempts.Add(1) > 2 {
			return nil
		}
		expired, cancel := context.WithTimeout(ctx, 0)
		defer cancel()
		return barrier(expired, c)
	})
	state, computed := new(counter), 0
	group, err := elastic.Open(ctx, elastic.Config{State: state}, tutti.WithJoin(<-a.door))
	if err != nil {
		t.Fatal(err)
	}
	err = group.Step(ctx, func(context.Context, *tutti.Comm) error { computed++; return nil }, state.apply)
	if err != nil || state.n != 1 || group.Steps() != 1 || computed == 0 || attempts.Load() < 3 {
		t.Errorf("%v after %d attempts, with %d applied", err, attempts.Load(), state.n)
	}
	_ = group.Close()
	if err := group.Step(ctx, barrier, state.apply); !errors.Is(err, tutti.ErrClosed) {
		t.Errorf("a step after Close gave %v", err)
	}
}

func TestAStateThatCannotBeSavedCostsOnlyTheNewcomer(t *testing.T) {
	state := &counter{unsavable: errors.New("disk full")}
	a := startMember(t, elastic.Config{Name: "a", State: state}, barrier, tutti.WithLogLevel(slog.LevelError))
	startMember(t, elastic.Config{Name: "b"}, barrier, tutti.WithJoin(<-a.door)).fails(t, nil, "could not save")
	for _, change := range []string{"a +a -", "ab +b -", "a + -b"} {
		a.sees(t, change)
	}
}

func TestAMemberThatSkipsItsLastCollectiveIsAMismatch(t *testing.T) {
	a := startMember(t, elastic.Config{MinSize: 2}, func(context.Context, *tutti.Comm) error { return nil })
	startMember(t, elastic.Config{}, barrier, tutti.WithJoin(<-a.door)).fails(t, tutti.ErrMismatch, "Agree")
}

func TestAComputeThatFindsItselfEvictedIsComputedAgain(t *testing.T) {
	group, err := elastic.Open(t.Context(), elastic.Config{State: new(counter)})
	if err != nil {
		t.Fatal(err)
	}
	defer group.Close()
	outcomes := []error{fmt.Errorf("Agree: %w", tutti.ErrEvicted), nil}
	err = group.Step(t.Context(), func(context.Context, *tutti.Comm) (err error) {
		err, outcomes = outcomes[0], outcomes[1:]
		return err
	}, new(counter).apply)
	if err != nil || len(outcomes) > 0 {
		t.Errorf("got %v, with %d attempts to go", err, len(outcomes))
	}
}
