package communicator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// lostRendezvousError is a child's rendezvous that could not be reached, or did not answer, for no reason that the parent knows.
type lostRendezvousError struct{ error }

func (e *lostRendezvousError) Unwrap() error { return e.error }

// awaitPeers registers at the rendezvous and returns the peer table.
// The child has no monitor until then, so only the parent's can tell that a rank will never come.
func (cr *creation) awaitPeers(ctx context.Context, c *Communicator, self topo.PeerInfo) (topo.PeerTable, error) {
	if cr.parent == nil {
		return cr.register(ctx, c, self)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		if notice := cr.parent.monitor.AwaitAbortReason(ctx, cr.conditions); notice != nil {
			cancel(&bootstrap.AbortError{Notice: notice, OfParent: true})
		}
	}()
	peers, err := cr.register(ctx, c, self)
	if abort, ok := errors.AsType[*bootstrap.AbortError](err); ok {
		silentNode := cr.slot.InTree && !abort.OfParent && abort.Cause == failure.Silent
		if silentNode && cr.settings.Silence >= cr.parent.monitor.SilenceLimit() {
			// The node has been silent for the parent's limit too. Failing the parent now keeps
			// the blame from going to a rank that closes on this news.
			cr.parent.fail(cr.inParent(abort))
		}
		return nil, err
	}
	if err == nil || socket.OutOfDescriptors(err) {
		return peers, err
	}
	return nil, cr.explainLostRendezvous(ctx, err)
}

// explainLostRendezvous gives the parent a moment to say why the rendezvous is gone, which it does by ending ctx.
func (cr *creation) explainLostRendezvous(ctx context.Context, err error) error {
	socket.Sleep(ctx, min(cr.settings.Silence, 250*time.Millisecond))
	if abort, ok := errors.AsType[*bootstrap.AbortError](context.Cause(ctx)); ok {
		return abort
	}
	if slot := cr.slot; slot.InTree && ctx.Err() != nil && slot.Node != slot.Rank {
		notice := &failure.Notice{Cause: failure.CauseOf(ctx.Err()), Rank: slot.Rank, Absent: []int{slot.Node}}
		return &bootstrap.AbortError{Notice: notice}
	}
	return &lostRendezvousError{err}
}

// register dials the rendezvous and waits there. The connection also shows which addresses are likely to work between the ranks.
func (cr *creation) register(ctx context.Context, c *Communicator, self topo.PeerInfo) (topo.PeerTable, error) {
	conn, err := cr.rendezvous.Dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("reach the rendezvous: %w", err)
	}
	if cr.parent != nil {
		c.locality = cr.parent.locality // asking the kernel would show in the time of a repair
	} else {
		c.locality.Own, _ = socket.LocalAddresses(nil) // it only improves the order of addresses
	}
	if _, remote := conn.RemoteAddr().(*net.TCPAddr); remote {
		c.locality.Reached = addressOf(conn.RemoteAddr())
		self.Addresses = preferring(addressOf(conn.LocalAddr()), self.Addresses)
	} else { // this rank is its own tree node
		self.Addresses = preferring(cr.selfInParent().Addresses[0].Addr(), self.Addresses)
	}
	wait := bootstrap.Wait{Limits: limitsOf(cr.settings), Dial: cr.rendezvous.Dial}
	if !cr.slot.InTree { // in a tree the parent's monitor warns, and names the rank
		wait.Suspect = func() {
			cr.settings.Log.Warn("tutti: the rendezvous is silent: its process is paused or cut off",
				"rank", cr.slot.Rank, "at", conn.RemoteAddr(), "fails_after", cr.settings.Silence)
		}
	}
	peers, err := bootstrap.Register(ctx, conn, cr.slot, self, wait)
	if err != nil {
		return nil, fmt.Errorf("the rendezvous at %v: %w", conn.RemoteAddr(), err)
	}
	return peers, nil
}

func addressOf(a net.Addr) netip.Addr { return a.(*net.TCPAddr).AddrPort().Addr().Unmap() }

// preferring returns addresses with one of them moved to the front.
func preferring(preferred netip.Addr, addresses []netip.AddrPort) []netip.AddrPort {
	if i := slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr() == preferred }); i > 0 {
		return slices.Concat(addresses[i:i+1], addresses[:i], addresses[i+1:])
	}
	return addresses
}
