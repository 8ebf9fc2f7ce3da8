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
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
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

// StreamedState is a State that is too large to be copied into one slice. Its MarshalBinary returns only a description,
// and the rest travels as messages, from where it lies on one member straight into place on the others.
type StreamedState interface {
	State
	// SendTo follows MarshalBinary, and sends the rest of the state to each of the ranks.
	SendTo(ctx context.Context, comm *tutti.Comm, ranks []int) error
	// ReceiveFrom follows UnmarshalBinary, and receives what that rank's SendTo sends.
	ReceiveFrom(ctx context.Context, comm *tutti.Comm, rank int) error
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
	Door string // the host:port at which it takes join requests

	id uint64 // random, and new each time that the process joins
}

// Change says how a group's members have changed. In the first that a member sees, all have joined.
type Change struct {
	Steps        uint64   // how many have been committed
	Members      []Member // by rank
	Rank         int      // this member's
	Joined, Left []Member
	Took         time.Duration // since this member stopped for it
}

// Group is one member's end of a group. Only Door and SetTimeout may be called during another call.
type Group struct {
	config   Config
	given    []tutti.Option // the options of Open, which each new communicator gets
	settings *settings.Values

	door         *door
	registration *registration // nil without a directory
	comm         *tutti.Comm   // nil while this process is no member
	err          error         // why it has left

	// The group, as this member last heard of it.
	id               uint64 // a random number, which tells it from another group of the same job
	generation       uint64 // how often its members have changed
	self             Member
	members          []Member // as last reported to OnChange
	knownDoors       []string // of all members
	minSize, maxSize int
	steps            uint64    // how many it has committed
	holds            stateKind // what this member's copy of the state is worth

	// Changes of membership.
	broken    bool           // comm must be repaired before its next use
	synced    bool           // all ranks of comm have the state
	stoppedAt time.Time      // when steps stopped for the change; zero while they go on
	closing   sync.WaitGroup // counts the closes in the background, which a silent rank can hold up
	admission admissionTimeout

	// Late members.
	watch          *lateWatch    // nil until comm is synced
	timeout        atomic.Int64  // as SetTimeout has set it
	timeoutChanged chan struct{} // tells the watch of that

	// Leaving.
	inStep       bool            // Step is running, so a Close is a deferred call during a panic or an exit
	lastContext  context.Context // of Open or Step; Close asks it whether the program was interrupted
	sawSpare     time.Time       // when a spare last waited at any member's door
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
	err = errors.Join(err, config.check(ctx))
	if err != nil {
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
	g := &Group{
		config: config, given: opts, settings: values, stoppedAt: time.Now(), lastContext: ctx,
		minSize: config.MinSize, maxSize: min(cmp.Or(config.MaxSize, topo.MaxRanks), topo.MaxRanks),
		admission: admissionTimeout{unit: values.Suspicion()}, timeoutChanged: make(chan struct{}, 1),
	}
	g.door, err = newDoor(values)
	if err != nil {
		return nil, fmt.Errorf("elastic: Open: listen at TUTTI_DOOR: %w", err)
	}
	err = g.foundOrJoin(ctx, launched, localSecret)
	if err == nil {
		err = g.ensureSynced(ctx)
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

// options returns the options for a new communicator. They include the secret, wherever that came from.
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
