package communicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Every communicator is made in one way. Its ranks register at a rendezvous and
// get the roster, start to watch each other, map their host's memory, and agree
// that all are ready. The calls differ in where they meet, and in who comes.

// meeting is how a rank reaches its rendezvous.
type meeting struct {
	secret   wire.Secret
	loopback bool // so all ranks are on this machine
	dial     func(context.Context) (net.Conn, error)
}

// birth is one rank's part in making a communicator.
type birth struct {
	call    string
	values  *settings.Values
	options CreateOptions // zero if the parent has reported the stages
	bootstrap.Slot
	meeting

	parent   *Communicator // nil for a rank that has none
	previous []int         // the parent's ranks that come first in the child
	reliance monitor.ChildConditions
}

// run returns the communicator, or the error for the caller.
func (b birth) run(ctx context.Context) (*Communicator, error) {
	err := b.options.reportValidated()
	if err != nil {
		return nil, err
	}
	if b.parent != nil {
		var done func()
		ctx, done = b.parent.whileOpen(ctx)
		defer done()
	}
	status.OfferMetrics(b.values.Metrics, b.values.Log)
	c, err := b.attempt(ctx)
	if err == nil {
		status.Note(status.Creation, b.call)
		return c, nil
	}
	refusal, refused := errors.AsType[*bootstrap.AbortError](err)
	from := errorContext{rank: b.Rank, hostOf: func(rank int) string {
		if refused && rank == refusal.Rank && refusal.Cause != failure.Mismatched {
			return refusal.Name
		}
		return ""
	}}
	if b.parent != nil {
		if b.parent.open.Err() != nil {
			return nil, b.parent.closedError()
		}
		b.parent.syncFailure()
		named := from.hostOf
		from = b.parent.errorContext("")
		known := from.hostOf
		from.hostOf = func(rank int) string { return cmp.Or(known(rank), named(rank)) }
	}
	from.op, from.ended = b.call, ctx.Err()
	switch {
	case refused:
		if refusal.InDoubt && b.parent != nil {
			b.parent.inDoubt.Store(true)
		}
		return nil, from.explain(b.inParent(refusal))
	case from.ended != nil && !errors.Is(err, from.ended):
		err = fmt.Errorf("%w: %w", &failure.WaitError{Err: from.ended}, err)
	}
	return nil, from.local(err)
}

// inParent renumbers a refusal for a caller that knows ranks as they are in the parent.
func (b birth) inParent(refusal *bootstrap.AbortError) *failure.Notice {
	if refusal.OfParent {
		return refusal.Notice
	}
	previous := func(rank int) int {
		if rank < len(b.previous) {
			return b.previous[rank]
		}
		return rank
	}
	notice := *refusal.Notice
	notice.Rank, notice.Other, notice.Absent = previous(notice.Rank), previous(notice.Other), nil
	for _, rank := range refusal.Absent {
		notice.Absent = append(notice.Absent, previous(rank))
	}
	slices.Sort(notice.Absent)
	return &notice
}

// attempt is run without the explaining. An error that concerns a rank is a *monitor.Refusal.
func (b birth) attempt(ctx context.Context) (*Communicator, error) {
	c := &Communicator{
		rank: b.Rank, size: b.Size, previous: b.previous, settings: b.values, secret: b.secret, loopback: b.loopback,
		engineReady: make(chan struct{}),
	}
	c.open, c.beginClose = context.WithCancel(context.Background())
	c.lifetime, c.endLifetime = context.WithCancel(context.Background())
	c.prepareMonitor(b.parent)
	if err := b.startUnlessShort(ctx, c); err != nil {
		c.stop()
		return nil, err
	}
	// The others may have the communicator. So where there is a group to split, this rank gets it too, even if it has failed.
	if err := c.startDevice(ctx); err != nil && ctx.Err() != nil && b.previous == nil {
		_ = c.Close()
		return nil, errors.New("the ranks were trying to map each other's device memory")
	}
	return c, nil
}

func (b birth) start(ctx context.Context, c *Communicator) (err error) {
	if c.settings.TLS != c.secret.TLS {
		return fmt.Errorf("%w: %w", failure.ErrInvalidUsage, wire.IncompatibleError{TLS: true})
	}
	if c.listener, err = listen(c.settings, b.loopback); err != nil {
		return err
	}
	card := newCard(c.settings, c.listener.addresses, b.parentCard())
	if card.Transports == 0 && !c.settings.Transports.Has(kind.Shm) {
		return fmt.Errorf("%w: TUTTI_TRANSPORT allows only %v, but %s", failure.ErrInvalidUsage, c.settings.Transports, card.Missing[0].Reason)
	}
	c.token = card.Token
	c.openRoutes()
	sharing := c.prepareSharing(&card)
	defer sharing.close()
	if c.peers, err = b.meet(ctx, c, card); err != nil {
		return err
	}
	tuning, err := algo.TuningOf(c.peers)
	if err == nil {
		c.topology, err = c.peers.Topology(nil)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", failure.ErrInvalidUsage, err)
	}

	c.startMonitor(b.parent)
	segment, err := sharing.attach(ctx)
	err = cmp.Or(c.adoptSegment(segment), err)
	detached, notice, inDoubt := c.monitor.AgreeOnCreation(ctx, err != nil, b.doubt(c.settings))
	if notice != nil {
		return &bootstrap.AbortError{Notice: notice, Name: c.peers[notice.Rank].Name, InDoubt: inDoubt}
	}
	if err != nil && !hungUp(err) {
		c.settings.Log.Warn("tutti: cannot share memory with the other ranks of this host", "rank", c.rank, "error", err)
	}
	defer func() {
		if err != nil && b.parent != nil {
			b.parent.inDoubt.Store(true) // the others go on without this rank
		}
	}()
	if len(detached) > 0 {
		if c.topology, err = c.peers.Topology(detached); err != nil {
			return fmt.Errorf("%w: %w", failure.ErrInvalidUsage, err)
		}
	}
	return c.startDataPath(tuning)
}

// startDataPath starts the transports and the engine, once the ranks have agreed that the communicator exists.
func (c *Communicator) startDataPath(tuning algo.Tuning) error {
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

func addressOf(a net.Addr) netip.Addr { return a.(*net.TCPAddr).AddrPort().Addr().Unmap() }

// parentCard returns this rank's card in the parent, or nil if it has none.
func (b birth) parentCard() *topo.PeerInfo {
	if b.parent == nil {
		return nil
	}
	return &b.parent.peers[b.parent.rank]
}

// doubt is how long a rank waits to learn whether the others made the communicator.
func (b birth) doubt(values *settings.Values) time.Duration {
	switch {
	case b.reliance.Repair > 0:
		return 0 // as a minority does, for as long as it takes
	case b.previous != nil:
		return 2 * values.Suspicion() // once the making has failed, a silent rank is given up after one
	}
	return 200 * time.Millisecond // it has no group to split
}

// meet gets the roster. Until then only the parent can tell that a rank will never come.
func (b birth) meet(ctx context.Context, c *Communicator, card topo.PeerInfo) (topo.PeerTable, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if b.parent != nil {
		go func() {
			if notice := b.parent.monitor.AwaitAbortReason(ctx, b.reliance); notice != nil {
				cancel(&bootstrap.AbortError{Notice: notice, OfParent: true})
			}
		}()
	}
	roster, err := b.register(ctx, c, card)
	refusal, refused := errors.AsType[*bootstrap.AbortError](err)
	if refused && b.InTree && !refusal.OfParent && refusal.Cause == failure.Silent && b.values.Silence >= b.parent.monitor.SilenceLimit() {
		b.parent.fail(b.inParent(refusal)) // so that no rank is blamed in its place, for closing on this news
	}
	if err == nil || refused || b.parent == nil || socket.OutOfDescriptors(err) {
		return roster, err
	}
	// The rendezvous is gone, and the parent is about to say why.
	socket.Sleep(ctx, min(b.values.Silence, 250*time.Millisecond))
	if refusal, ok := errors.AsType[*bootstrap.AbortError](context.Cause(ctx)); ok {
		return nil, refusal
	}
	if b.InTree && ctx.Err() != nil && b.Hub != b.Rank {
		return nil, &bootstrap.AbortError{Notice: &failure.Notice{Cause: failure.CauseOf(ctx.Err()), Rank: b.Rank, Absent: []int{b.Hub}}}
	}
	return nil, &lostMeeting{err}
}

// lostMeeting is a rendezvous that could not be reached, or did not answer.
type lostMeeting struct{ error }

func (l *lostMeeting) Unwrap() error { return l.error }

func (b birth) register(ctx context.Context, c *Communicator, card topo.PeerInfo) (topo.PeerTable, error) {
	conn, err := b.dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("reach the rendezvous: %w", err)
	}
	if b.parent != nil {
		c.locality = b.parent.locality // asking the kernel would show in the time of a repair
	} else {
		c.locality.Own, _ = socket.LocalAddresses(nil) // it only improves the order of addresses
	}
	if _, remote := conn.RemoteAddr().(*net.TCPAddr); remote {
		c.locality.Reached = addressOf(conn.RemoteAddr())
		card.Addresses = preferring(addressOf(conn.LocalAddr()), card.Addresses)
	} else { // this rank is its own hub
		card.Addresses = preferring(b.parentCard().Addresses[0].Addr(), card.Addresses)
	}
	wait := bootstrap.Wait{Limits: limitsOf(b.values), Dial: b.dial}
	if !b.InTree { // or else the parent warns, and names the rank
		wait.Suspect = func() {
			b.values.Log.Warn("tutti: the rendezvous is silent: its process is paused or cut off", "rank", b.Rank, "at", conn.RemoteAddr(), "fails_after", b.values.Silence)
		}
	}
	roster, err := bootstrap.Register(ctx, conn, b.Slot, card, wait)
	if err != nil {
		return nil, fmt.Errorf("the rendezvous at %v: %w", conn.RemoteAddr(), err)
	}
	return roster, nil
}
