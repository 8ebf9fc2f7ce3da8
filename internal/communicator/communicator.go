package communicator

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu/exec"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Communicator is one rank's end of a communicator. The methods that tutti.Comm also has are documented there.
//
// tutti.Comm is defined by this type, so it must have no exported or embedded field.
// A field whose comment names no writer or lock is set during creation and then only read.
type Communicator struct {
	// The ranks, and how to reach them: create.go and routes.go.
	rank, size int
	previous   []int // the first ranks' numbers in the parent; later ranks are new
	settings   *settings.Values
	peers      topo.PeerTable
	topology   *topo.Topology
	secret     wire.Secret
	token      uint64 // tells this rank's routes from those of other communicators on the process's port
	listener   *bootstrap.Listener
	loopback   bool // all ranks are on this machine
	locality   socket.Locality

	// Failure detection: monitor.go.
	monitor      *monitor.Monitor
	endpoint     *liveness.Endpoint
	monitorReady chan struct{} // closed once monitor is set
	tombstones   *tombstones

	// The progress engine: engine.go.
	engine      *engine.Engine
	engineReady chan struct{} // closed once engine and links are set
	planner     *algo.Planner
	history     operation.History // the engine appends to it and the monitor reads it, under its own lock

	// The transports: transports.go.
	segment     *shm.Segment       // nil if the rank is alone on its host
	ownDoorbell *shm.Doorbell      // nil unless the rank is alone on its host
	ownSlots    *memory.Registered // its part of the staging buffer, which adapters use in place; nil if it has none
	singleCopy  bool               // the host's ranks read each other's buffers
	shmFaults   inject.Shm
	links       *network.Links
	connecting  sync.WaitGroup // counts the goroutines that are building links

	// Device memory: device.go.
	gpu *exec.Executor // nil if the rank has no GPU

	// Agreements and children, each with its own lock: agree.go, repair.go, grow.go, shrink.go and child.go.
	agreeing        agreeing
	repairing       repairing
	growing         growing
	shrinks         sync.Map // holds a *shrinkQueue for each list of members
	childRendezvous bootstrap.ChildRendezvous
	inDoubt         atomic.Bool // a creation sets it if the other ranks may have a child that this rank gave up on

	// Status reports and traces: status.go.
	unregister    func()
	agreeingSince atomic.Int64               // the recorder.Timestamp at which the present Agree began, or 0
	regrouping    atomic.Pointer[regrouping] // the latest Grow, Shrink or Repair, while it is in progress
	traceOnce     sync.Once

	// Closing: close.go.
	open        context.Context // ends when Close begins, and with it the calls that wait outside the engine
	beginClose  context.CancelFunc
	lifetime    context.Context // ends once the engine and the monitor have stopped
	endLifetime context.CancelFunc
	closeOnce   sync.Once
	reported    atomic.Bool // any call that returns the failure sets it, so that Close need not
}

// Rank returns this rank's number, from 0.
func (c *Communicator) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Communicator) Size() int { return c.size }

// Hash returns a number that is the same on all ranks and differs between communicators, as NCCL's commHash does.
func (c *Communicator) Hash() uint64 { return c.peers[0].Token }

// PreviousRanks returns each rank's number in the parent, or -1 for a rank that is new.
func (c *Communicator) PreviousRanks() []int {
	return append(slices.Clone(c.previous), slices.Repeat([]int{-1}, c.size-len(c.previous))...)
}

// Err returns why the communicator failed, else ErrClosed if it is closed, else nil.
func (c *Communicator) Err() error {
	if notice := c.engine.Failure(); notice != nil {
		c.noteReported()
		return c.errorContext("").explain(notice)
	}
	if c.open.Err() != nil {
		return c.closedError()
	}
	return nil
}

// noteReported is called just before a call returns the communicator's failure.
func (c *Communicator) noteReported() {
	c.reported.Store(true)
	c.writeTrace()
}

// Revoke fails the communicator on every rank, releases this rank's CUDA streams, and leaves it open.
func (c *Communicator) Revoke() {
	c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank, Detail: "by Revoke"})
}

// abort fails the communicator at the caller's own request. Such a caller will not use
// what the failed operations left in their buffers, so the streams that they hold can go on.
func (c *Communicator) abort(notice *failure.Notice) {
	c.reportLaunched()
	c.releaseStreams()
	c.fail(notice)
}

// fail fails the communicator on every rank, unless it has failed or closed.
func (c *Communicator) fail(notice *failure.Notice) {
	c.monitor.Broadcast(notice)
	if c.lifetime.Err() == nil {
		c.engine.Fail(notice)
	}
}

// syncFailure gives the engine a failure that is still on its way from the monitor.
// A call that ends because of such a failure calls it first, so that Err shows the failure from then on.
func (c *Communicator) syncFailure() {
	if notice := c.monitor.Failure(); notice != nil {
		c.fail(notice)
	}
}
