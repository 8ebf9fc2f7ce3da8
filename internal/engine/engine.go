package engine

import (
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// Planner makes this rank's plan for a collective. Only the progress thread calls it.
type Planner interface {
	Plan(*operation.Shape) *plan.Plan
	// PlanZeroCopy is for a call whose Plan has an Offer, once all the ranks of the host have made theirs.
	PlanZeroCopy(shape *operation.Shape, anyInPlace bool) *plan.Plan
}

// Monitor is what the engine needs to know of the other ranks, and to tell them. Only the progress thread calls it.
type Monitor interface {
	// Broadcast tells the other ranks of a failure that was found here.
	Broadcast(*failure.Notice)
	// CheckMismatch hastens the comparison of call histories, and returns a mismatch that is known already.
	CheckMismatch() *failure.Notice
	// Stragglers returns, after a short wait at most, the ranks that have not reached a collective.
	Stragglers(seq uint64) []int
}

// Config describes a rank to its engine.
type Config struct {
	Rank, Size int
	Planner    Planner
	Monitor    Monitor
	History    *operation.History

	// Connect starts links without waiting. Each ends in a call of Attach or Unreachable.
	Connect func(peers []int)

	Host     []int             // the ranks that share Staging
	Staging  transport.Staging // nil if Host has one rank
	Offers   transport.Offers  // likewise
	Doorbell transport.Doorbell
	// MaxFastMessage is the size up to which a link in shared memory takes and gives a message whole, in one call.
	MaxFastMessage int

	// System provides the clock and the ways to wait. The engine reads the real time only to measure, as for the flight recorder.
	System     progress.System
	WaitPolicy progress.Policy

	// CloseLimit bounds Close. Only while a peer would lose data does Close wait on, for DeliveryLimit in all.
	CloseLimit, DeliveryLimit time.Duration
}

// Engine runs the operations of one rank of one communicator. Its exported methods are safe for concurrent use.
type Engine struct {
	thread progress.Thread
	spare  atomic.Pointer[Request] // the request that the last blocking call used; taken by whoever swaps it out
	clock  progress.Clock

	size, maxFastMessage int // from Config

	// The rest belongs to the progress thread.
	health      health
	requests    requests
	collectives collectives
	messages    messages
	endpoint    p2p.Endpoint
	sweeper     progress.Sweeper
	closing     closing
	repeats     repeats
	replayer    Replayer // nil unless a graph has captured an operation

	expectsMore  bool      // the last request was on a stream, and the wait for another has not ended
	lingersUntil time.Time // zero until that wait has begun
}

// sweepInterval bounds how long a peer waits for an acknowledgement from a rank that makes no calls.
const sweepInterval = 50 * time.Millisecond

// New starts an engine. Close stops it.
func New(config Config) *Engine {
	e := &Engine{clock: config.System, size: config.Size, maxFastMessage: config.MaxFastMessage}
	e.health = health{
		rank: config.Rank, monitor: config.Monitor, history: config.History, clock: config.System, endpoint: &e.endpoint,
	}
	e.requests.thread = &e.thread
	e.collectives = collectives{
		requests: &e.requests, health: &e.health, history: config.History,
		interpreter: interpreter{
			rank: config.Rank, size: config.Size, host: config.Host, staging: config.Staging, offers: config.Offers,
			plans:    planCache{planner: config.Planner},
			endpoint: &e.endpoint, health: &e.health, thread: &e.thread, system: config.System,
		},
	}
	if preferred := config.WaitPolicy.Preferred; preferred != nil {
		e.collectives.interpreter.cpuSharers = preferred.Sharers
	}
	e.messages = messages{requests: &e.requests, health: &e.health, endpoint: &e.endpoint, thread: &e.thread}
	e.closing = closing{limit: config.CloseLimit, deliveryLimit: config.DeliveryLimit}
	e.endpoint.Init(p2p.Config{
		Rank: config.Rank, Size: config.Size, Host: config.Host, MaxFast: config.MaxFastMessage,
		Connect: config.Connect, Mismatch: e.health.mismatch, BadFrame: e.health.badFrame,
		SweepWithin: e.sweeper.SweepWithin, Poll: config.System.Poll,
	})
	e.sweeper.Init(&e.thread, (*work)(e), min(sweepInterval, config.CloseLimit/4))
	e.thread.Start(config.System, config.WaitPolicy, config.Doorbell, (*work)(e))
	return e
}

// post has the progress thread call f, and reports false if the engine has closed.
func (e *Engine) post(f func()) bool { return e.thread.Post(progress.Func(f)) }

// Attach hands over the link to a peer. After Close it is ignored, and the link stays its maker's to close.
func (e *Engine) Attach(rank int, conn transport.Conn) {
	e.post(func() {
		e.endpoint.Attach(rank, conn)
		if e.endpoint.HasSockets() {
			e.sweeper.Enable()
			e.sweeper.Use()
		}
	})
}

// Wake says that a link, or the staging buffer, has news that nothing else would show. A link that changes its
// descriptor, or has something to write that the engine did not give it, must call it.
func (e *Engine) Wake(rank int) {
	e.post(func() {
		e.sweeper.Use()
		e.endpoint.Serve(rank)
	})
}

// Unreachable says that no link to a peer could be made. That fails whatever needs the link.
func (e *Engine) Unreachable(rank int, err error) {
	e.post(func() { e.endpoint.Unreachable(rank, err) })
}

// Departed says that a peer has closed, after all that it sent had arrived.
func (e *Engine) Departed(rank int) {
	e.post(func() {
		e.endpoint.Depart(rank)
		e.collectives.interpreter.departed(rank)
	})
}

// Fail fails the communicator for a reason that was found elsewhere, unless it has failed already.
func (e *Engine) Fail(notice *failure.Notice) {
	if e.health.failure.CompareAndSwap(nil, notice) {
		e.post(e.abandon)
	}
}

// Failure returns why the communicator failed, or nil.
func (e *Engine) Failure() *failure.Notice { return e.health.failure.Load() }
