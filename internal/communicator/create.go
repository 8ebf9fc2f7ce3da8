package communicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// creation is one rank's part in making a communicator.
//
// Every communicator is made in one way. Its ranks register at a rendezvous and get the peer table. They start their monitors,
// map their host's shared memory, and agree that all are ready, so that all get the communicator or none does. Then each
// starts its engine. Init, Join, Grow, Shrink, Split and Repair differ only in which ranks come, and to which rendezvous.
type creation struct {
	call       string // the API's name for it, for errors
	settings   *settings.Values
	slot       bootstrap.Slot
	rendezvous bootstrap.Rendezvous

	parent     *Communicator           // nil for a rank that has none
	previous   []int                   // the parent's ranks that come first in the child; nil if no rank has a parent
	conditions monitor.ChildConditions // what must stay true of the parent for the rendezvous to be worth the wait
}

// run makes the communicator, or returns the error for the caller.
func (cr *creation) run(ctx context.Context) (*Communicator, error) {
	if cr.parent != nil {
		var done func()
		ctx, done = cr.parent.whileOpen(ctx)
		defer done()
	}
	status.OfferMetrics(cr.settings.Metrics, cr.settings.Log)
	c, err := cr.attempt(ctx)
	if err != nil {
		return nil, cr.explain(ctx, err)
	}
	status.CountOccurrence(status.Creation, cr.call)
	return c, nil
}

// attempt makes the communicator. An error that concerns a rank is a *bootstrap.AbortError.
func (cr *creation) attempt(ctx context.Context) (*Communicator, error) {
	c := &Communicator{
		rank: cr.slot.Rank, size: cr.slot.Size, previous: cr.previous, settings: cr.settings,
		secret: cr.rendezvous.Secret, loopback: cr.rendezvous.Loopback, engineReady: make(chan struct{}),
	}
	c.open, c.beginClose = context.WithCancel(context.Background())
	c.lifetime, c.endLifetime = context.WithCancel(context.Background())
	c.prepareMonitor(cr.parent)
	if err := cr.startWatchingDescriptors(ctx, c); err != nil {
		c.stop()
		return nil, err
	}
	// The other ranks may have the communicator by now. If they came from a group, which
	// must not be split, this rank gets the communicator too, even if it has failed already.
	if err := c.startDevice(ctx); err != nil && ctx.Err() != nil && cr.previous == nil {
		_ = c.Close()
		return nil, errors.New("the ranks were trying to map each other's device memory")
	}
	return c, nil
}

// start takes a communicator from the rendezvous to a running engine. If it fails, the caller stops what it has started.
func (cr *creation) start(ctx context.Context, c *Communicator) error {
	self, err := cr.listen(c)
	if err != nil {
		return err
	}
	exchange := bootstrap.NewSegmentExchange(c.lifetime)
	defer exchange.Close()
	if self.Host != 0 {
		if err := exchange.Listen(c.route(wire.Segment), c.secret, c.whenReady); err != nil {
			c.settings.Log.Warn("tutti: cannot share memory", "rank", c.rank, "error", err)
			self.Host = 0 // which makes the rank a host of its own
		}
	}

	c.peers, err = cr.awaitPeers(ctx, c, self)
	if err != nil {
		return err
	}
	tuning, err := algo.TuningOf(c.peers)
	if err != nil {
		return fmt.Errorf("%w: %w", failure.ErrInvalidUsage, err)
	}
	if err := c.setTopology(nil); err != nil {
		return err
	}

	c.startMonitor(cr.parent)
	segmentErr := c.attachSegment(ctx, exchange)
	detached, notice, inDoubt := c.monitor.AgreeOnCreation(ctx, segmentErr != nil, cr.doubtLimit(c.settings))
	if notice != nil {
		return &bootstrap.AbortError{Notice: notice, Name: c.peers[notice.Rank].Name, InDoubt: inDoubt}
	}
	if segmentErr != nil && !bootstrap.HungUp(segmentErr) {
		c.settings.Log.Warn("tutti: cannot share memory with the other ranks of this host", "rank", c.rank, "error", segmentErr)
	}

	err = c.startDataPath(tuning, detached)
	if err != nil && cr.parent != nil {
		cr.parent.inDoubt.Store(true) // the others go on without this rank
	}
	return err
}

// listen opens the rank's routes, and returns its row of the peer table.
func (cr *creation) listen(c *Communicator) (self topo.PeerInfo, err error) {
	if c.settings.TLS != c.secret.TLS {
		return self, fmt.Errorf("%w: %w", failure.ErrInvalidUsage, wire.IncompatibleError{TLS: true})
	}
	c.listener, err = bootstrap.Listen(c.settings, c.loopback)
	if err != nil {
		return self, err
	}
	self, err = c.describeSelf(cr.selfInParent())
	if err != nil {
		return self, err
	}
	c.token = self.Token
	c.openRoutes()
	return self, nil
}

// describeSelf returns this rank's row of the peer table. It fails if the settings leave the rank no transport.
func (c *Communicator) describeSelf(inParent *topo.PeerInfo) (topo.PeerInfo, error) {
	values := c.settings
	self := bootstrap.Describe(values, c.listener.Addresses, inParent)
	self.Transports, self.Missing = detectTransports(values)
	sharesMemory := values.Transports.Has(kind.Shm)
	if self.Transports == 0 && !sharesMemory {
		return self, fmt.Errorf("%w: TUTTI_TRANSPORT allows only %v, but %s",
			failure.ErrInvalidUsage, values.Transports, self.Missing[0].Reason)
	}
	if values.Device != nil {
		self.GPU = values.Device.(*gpu.Device).EncodePeerInfo(values.IPC && sharesMemory, values.SeparateGPUs, values.Log)
	}
	return self, nil
}

// selfInParent returns this rank's row of the parent's peer table, or nil if it has no parent.
func (cr *creation) selfInParent() *topo.PeerInfo {
	if cr.parent == nil {
		return nil
	}
	return &cr.parent.peers[cr.parent.rank]
}

// setTopology groups the ranks into hosts. detached is the ranks that could not map their host's segment.
func (c *Communicator) setTopology(detached []int) (err error) {
	c.topology, err = c.peers.Topology(detached)
	if err != nil {
		return fmt.Errorf("%w: %w", failure.ErrInvalidUsage, err)
	}
	return nil
}

// attachSegment maps the host's shared memory. A rank that fails to does without, once all ranks have agreed on that.
func (c *Communicator) attachSegment(ctx context.Context, exchange *bootstrap.SegmentExchange) error {
	segment, err := exchange.Attach(ctx, bootstrap.SegmentConfig{
		Rank: c.rank, Topology: c.topology, First: c.target(c.topology.HostOf(c.rank)[0], wire.Segment),
		Timeout: c.settings.Suspicion(), Failed: func() bool { return c.monitor.Failure() != nil },
	})
	return cmp.Or(c.adoptSegment(segment), err)
}

// doubtLimit is how long a rank that has voted, and then gives up, waits to learn whether the others made the communicator.
func (cr *creation) doubtLimit(values *settings.Values) time.Duration {
	switch {
	case cr.conditions.Repair > 0:
		return 0 // no limit: a repair waits for as long as it takes, as a minority does
	case cr.previous != nil:
		return 2 * values.Suspicion() // once a creation has failed, a silent rank is given up after one such time
	}
	return 200 * time.Millisecond // there is no group that the doubt could split
}

// startDataPath starts the transports and the engine, once the ranks have agreed that the communicator exists.
func (c *Communicator) startDataPath(tuning algo.Tuning, detached []int) error {
	if len(detached) > 0 {
		if err := c.setTopology(detached); err != nil {
			return err
		}
	}
	staging, doorbell, err := c.startSharedMemory(tuning.SingleCopy)
	if err != nil {
		return err
	}
	c.startEngine(tuning, staging, doorbell)
	c.startLinks()
	close(c.engineReady)
	c.monitor.Subscribe(c.engine)
	c.registerStatus()
	c.settings.Log.Info("tutti: communicator ready",
		"communicator", c.name(), "rank", c.rank, "size", c.size, "address", c.peers[c.rank].Addresses[0],
		"hosts", len(c.topology.Hosts), "ranks_on_host", len(c.topology.HostOf(c.rank)), "ranks_per_core", c.topology.RanksPerCore)
	return nil
}

// explain turns the error of an attempt into the caller's. A caller that has a parent knows ranks by their numbers there.
func (cr *creation) explain(ctx context.Context, err error) error {
	abort, aborted := errors.AsType[*bootstrap.AbortError](err)
	from := errorContext{rank: cr.slot.Rank, op: cr.call}
	if cr.parent != nil {
		if cr.parent.open.Err() != nil {
			return cr.parent.closedError()
		}
		cr.parent.syncFailure()
		from = cr.parent.errorContext(cr.call)
	}
	from.ended = ctx.Err()
	if !aborted {
		if from.ended != nil && !errors.Is(err, from.ended) {
			err = fmt.Errorf("%w: %w", &failure.WaitError{Err: from.ended}, err)
		}
		return from.local(err)
	}
	if abort.InDoubt && cr.parent != nil {
		cr.parent.inDoubt.Store(true)
	}
	if abort.Cause != failure.Mismatched { // the detail of a mismatch names the hosts itself
		from.extraRank, from.extraHost = abort.Rank, abort.Name
	}
	return from.explain(cr.inParent(abort))
}

// inParent returns an abort's notice with the ranks numbered as in the parent. Newcomers keep their numbers.
func (cr *creation) inParent(abort *bootstrap.AbortError) *failure.Notice {
	if abort.OfParent {
		return abort.Notice
	}
	previous := func(rank int) int {
		if rank < len(cr.previous) {
			return cr.previous[rank]
		}
		return rank
	}
	notice := *abort.Notice
	notice.Rank, notice.Other = previous(notice.Rank), previous(notice.Other)
	notice.Absent = nil
	for _, rank := range abort.Absent {
		notice.Absent = append(notice.Absent, previous(rank))
	}
	slices.Sort(notice.Absent)
	return &notice
}
