// Package elastic runs a loop of steps on a group whose members die, join and leave.
//
// Every member holds a copy of some state. A step has two parts: compute, which
// may communicate but leaves the state alone, and apply, which changes it and runs
// only once all members have agreed that compute succeeded. So a step commits on
// every survivor or on none, without a snapshot, and one that fails is computed
// again by the repaired group. Newcomers knock at any member's door, are admitted
// between steps, and get the state from the members.
package elastic

import (
	"cmp"
	"context"
	"encoding"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Errors to test for with [errors.Is].
var (
	// ErrJobOver says that this process came too late: the job has ended, and there is nothing left to do.
	ErrJobOver = errors.New("the job is over")
	// ErrSuperseded says that the job has another group, which has committed more steps than this one.
	ErrSuperseded = errors.New("superseded by another group")
)

// State is what every member has a copy of. It is saved and loaded only between steps, or as a member leaves.
type State interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

// Config describes a member. It gets MinSize and MaxSize from the group, along with the state.
type Config struct {
	State   State
	MinSize int    // with fewer members, steps wait for newcomers; 0 means 1
	MaxSize int    // with this many, newcomers wait as spares; 0 means no limit
	Name    string // by which others hear of this member; the default is its host and process ID
	// OnChange, if set, is called from Open and Step when the members have changed and all have the state.
	OnChange func(Change)
}

// Member is one process of a group.
type Member struct {
	Name string
	Door string // the host:port at which it takes newcomers

	id uint64
}

// Change says how a group's members have changed. In the first that a member sees, all have joined.
type Change struct {
	Steps        uint64   // how many have been committed
	Members      []Member // by rank
	Joined, Left []Member
	Took         time.Duration // since this member stopped for it
}

// Group is one member's end of a group. Only Door may be called during another call.
type Group struct {
	config   Config
	given    []tutti.Option
	settings *settings.Values
	door     *door
	listing  *listing    // nil without a directory
	comm     *tutti.Comm // nil once this member has left
	err      error       // why it left

	id, generation   uint64 // the group's random number, and how often its members have changed
	self             Member
	members          []Member
	knownDoors       []string // the members', when this process last heard of them
	minSize, maxSize int
	steps            uint64
	holds            holding

	closing            sync.WaitGroup // a communicator may take a while to take leave of a silent rank
	broken, introduced bool
	stoppedAt          time.Time // zero while steps go on
	patience           patience

	inStep       bool
	lastContext  context.Context // of Open or Step; Close asks it whether the program was interrupted
	sawSpare     time.Time       // when one last waited at any member's door
	leaving      bool            // this member is handing the state over
	lastState    []byte          // what it hands over, once that is saved
	hasSuccessor bool            // some member is not leaving
	finished     bool            // the program has said that the job is over
}

// Open makes this process a member, and returns once it has the state.
//
// If TUTTI_RENDEZVOUS names a directory or etcd, it joins the group that it finds there, or founds it.
// It waits for members that may only be paused, and returns [ErrJobOver] if the job has ended.
// Otherwise, if a launcher or TUTTI_RANK gives it a rank, it founds a group with the other ranks of
// [tutti.InitFromEnv], and all start from the state of one of them. Otherwise it
// joins through the doors in TUTTI_JOIN, and fails if none answers in time.
// With none of these, it founds a group alone. "tutti run --elastic" sets all that is needed.
func Open(ctx context.Context, config Config, opts ...tutti.Option) (*Group, error) {
	opts = append(slices.Clip(opts), tutti.Option(settings.Elastic))
	values, err := settings.Resolve(nil, opts)
	if err = errors.Join(err, config.check(ctx)); err != nil {
		return nil, fmt.Errorf("elastic: Open: %w: %w", tutti.ErrInvalidArgument, err)
	}
	localSecret := !values.Secret.IsSet() && values.Directory != nil && values.Directory.Scheme == "file"
	launched, err := foundsWithRanks(values)
	if err == nil && !launched {
		err = values.EnsureSecret()
	}
	if err != nil {
		return nil, fmt.Errorf(`elastic: Open: %w: unless "tutti run --elastic" starts it, %w`, tutti.ErrInvalidUsage, err)
	}
	host, _ := os.Hostname() // only a label
	config.Name = cmp.Or(config.Name, fmt.Sprintf("%s/%d", cmp.Or(values.HostID, host), os.Getpid()))
	g := &Group{config: config, given: opts, settings: values, stoppedAt: time.Now(), lastContext: ctx}
	g.patience = patience{unit: values.Suspicion()}
	g.minSize, g.maxSize = config.MinSize, min(cmp.Or(config.MaxSize, topo.MaxRanks), topo.MaxRanks)
	if g.door, err = newDoor(values); err != nil {
		return nil, fmt.Errorf("elastic: Open: listen at TUTTI_DOOR: %w", err)
	}
	if err = g.enter(ctx, launched, localSecret); err == nil {
		err = g.settle(ctx)
	}
	if err != nil {
		return nil, g.fail("Open", err)
	}
	return g, nil
}

// foundsWithRanks reports whether this process founds its group with the other ranks of a launcher.
func foundsWithRanks(values *settings.Values) (bool, error) {
	// A replacement has doors, and inherits the variables of whatever launcher started "tutti run".
	if values.Directory != nil || values.Rank < 0 && len(values.Join) > 0 {
		return false, nil
	}
	place, err := values.Place()
	return place.Rank >= 0, err
}

// options returns those for a new communicator. They have the secret, wherever that came from.
func (g *Group) options() []tutti.Option {
	if !g.settings.Secret.IsSet() {
		return g.given
	}
	return append(slices.Clip(g.given), tutti.WithSecret(g.settings.Secret.Reveal()))
}

func (c Config) check(ctx context.Context) error {
	switch {
	case ctx == nil || c.State == nil:
		return errors.New("the context or the state is nil")
	case c.MinSize < 0 || c.MaxSize < 0 || c.MaxSize > 0 && c.MaxSize < c.MinSize:
		return fmt.Errorf("no size is from MinSize %d to MaxSize %d", c.MinSize, c.MaxSize)
	}
	return nil
}

// Steps returns how many steps the group has committed, which is the number of the one being computed.
func (g *Group) Steps() uint64 { return g.steps }

// Door returns the host:port at which this member takes newcomers.
func (g *Group) Door() string { return g.door.addresses[0] }

// Step commits one step. It calls compute as often as it takes, each time with the
// present communicator, whose rank and size may differ from the last. Then it
// calls apply, once. compute must not change the state, keep or close the
// communicator, or leave operations pending.
//
// A member that finds itself evicted, as after a long pause, joins again and takes
// the group's state. So Steps may rise by more than one.
//
// Step fails if ctx ends, if compute fails for a reason of its own or through
// mismatched calls, if apply fails, with [ErrSuperseded], with [ErrJobOver] if the others
// have evicted this member and finished, or if this member cannot go on.
// It has then left the group, which may or may not commit the step without it.
func (g *Group) Step(ctx context.Context, compute func(context.Context, *tutti.Comm) error, apply func() error) error {
	if ctx == nil || compute == nil || apply == nil {
		return fmt.Errorf("elastic: Step: %w: the context or a function is nil", tutti.ErrInvalidArgument)
	}
	if g.err != nil {
		return g.err
	}
	g.inStep, g.lastContext = true, ctx
	err := g.commit(ctx, compute, apply)
	g.inStep = false
	if err != nil {
		return g.fail("Step", err)
	}
	return nil
}

func (g *Group) commit(ctx context.Context, compute func(context.Context, *tutti.Comm) error, apply func() error) error {
	for {
		committed, err := g.try(ctx, compute)
		if err != nil {
			return err
		}
		if committed {
			break
		}
		g.interrupt()
	}
	if err := apply(); err != nil {
		g.holds = nothing // it may be half changed
		return err
	}
	g.setSteps(g.steps + 1)
	return nil
}

func (g *Group) setSteps(steps uint64) {
	g.steps = steps
	if g.listing != nil {
		g.listing.rivalry.ownSteps.Store(steps)
	}
}

func (g *Group) try(ctx context.Context, compute func(context.Context, *tutti.Comm) error) (committed bool, err error) {
	if err := g.gather(ctx); err != nil {
		return false, err
	}
	if err := compute(ctx, g.comm); err != nil || g.comm.Err() != nil {
		return false, g.unlessRepairable(ctx, err) // to the others, a repair is a vote against
	}
	if committed, err = g.comm.Agree(ctx, true); errors.Is(err, tutti.ErrEvicted) {
		return false, nil
	}
	return committed, err
}

// unlessRepairable returns err, unless it is one that a repaired group would not meet again.
func (g *Group) unlessRepairable(ctx context.Context, err error) error {
	failure := g.comm.Err()
	if ctx.Err() == nil && (failure != nil || errors.Is(err, tutti.ErrEvicted)) && !errors.Is(failure, tutti.ErrMismatch) {
		return nil
	}
	return cmp.Or(err, ctx.Err(), g.comm.Err())
}

func (g *Group) interrupt() {
	g.broken = true
	if g.stoppedAt.IsZero() {
		g.stoppedAt = time.Now()
	}
}

// gather returns when the group is whole, has admitted whom it can, and is large enough.
func (g *Group) gather(ctx context.Context) error {
	for {
		if err := g.settle(ctx); err != nil {
			return err
		}
		p, err := g.takePoll(ctx, g.maxSize)
		if p.verdict == giveWay {
			return fmt.Errorf("%w, which was founded while the rendezvous had lost this group's records, and is ahead of its %d steps", ErrSuperseded, g.steps)
		}
		if p.admissible > 0 {
			err = g.admit(ctx, p, g.maxSize)
		}
		switch {
		case err != nil && ctx.Err() != nil:
			return err
		case err != nil:
			g.settings.Log.Info("tutti: admitting newcomers failed", "error", err)
			g.interrupt()
		case p.admissible > 0:
		case p.verdict == standStill:
			socket.Sleep(ctx, knockInterval) // the next poll fails if ctx has ended
		case g.comm.Size() >= g.minSize:
			return nil
		case !socket.Sleep(ctx, knockInterval):
			return fmt.Errorf("the group has %d of the %d members that it needs: %w", g.comm.Size(), g.minSize, ctx.Err())
		}
	}
}

// settle returns when this member has a working communicator, all of whose ranks have the state.
func (g *Group) settle(ctx context.Context) error {
	for {
		if g.broken {
			if err := g.repair(ctx); err != nil {
				return err
			}
		}
		if g.introduced {
			return nil
		}
		if err := g.introduce(ctx); err != nil {
			if err = g.unlessRepairable(ctx, err); err != nil {
				return err
			}
			g.interrupt()
		}
	}
}

// repair replaces a communicator that has failed.
func (g *Group) repair(ctx context.Context) error {
	// A member without the state has no vote, or newcomers could evict its last holder.
	// By closing its communicator, it no longer counts towards a majority.
	if g.holds == nothing {
		return g.rejoin(ctx)
	}
	began := time.Now()
	if g.leaving {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, g.patience.at(began)/2)
		defer cancel()
	}
	// A repair may have to wait out the silence limit. One that takes twice as long most likely has no majority.
	warning := time.AfterFunc(2*g.settings.Silence, func() {
		g.settings.Log.Warn("tutti: the group cannot go on until a majority of its members answers; the silent ones may only be paused or cut off",
			"waited", time.Since(began).Round(time.Second))
	})
	repaired, err := g.comm.Repair(ctx, tutti.Option(settings.Elastic))
	warning.Stop()
	if err == nil {
		g.patience.learn(began, time.Now())
		g.moveTo(repaired)
	}
	if !errors.Is(err, tutti.ErrEvicted) || g.leaving {
		return err
	}
	if failed := g.rejoin(ctx); failed != nil {
		return fmt.Errorf("%w, and could not join again: %w", err, failed)
	}
	return nil
}

// rejoin makes this member a newcomer again, and returns when it has been admitted.
func (g *Group) rejoin(ctx context.Context) error {
	g.holds = nothing
	g.door.shut(false)
	g.moveTo(nil)
	g.unlist()
	return g.join(ctx)
}

func (g *Group) moveTo(next *tutti.Comm) {
	if g.comm != nil {
		g.closing.Go(closer(g.comm))
	}
	g.comm, g.broken, g.introduced = next, false, false
}

// closer returns what closes a communicator that has been replaced, and whose errors no longer matter.
func closer(c *tutti.Comm) func() { return func() { _ = c.Close() } }
