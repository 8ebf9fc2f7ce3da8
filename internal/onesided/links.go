package onesided

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// Link links to the agents at some addresses, all at once, and returns a result for each.
func (a *Agent) Link(ctx context.Context, addresses ...string) []error {
	return each(addresses, func(address string) error { return inCall(a.link(ctx, address), "link to %s", address) })
}

func (a *Agent) link(ctx context.Context, address string) error {
	if ctx == nil {
		return errNilContext
	}
	hosts, number, err := splitAddress(address)
	if err != nil || len(hosts) == 0 || number == 0 {
		return cmp.Or(err, errIncomplete)
	}
	old, _ := a.peerAt(address)
	if old != nil && old.usable() {
		return nil
	}
	// A link that does not work just now may be to an agent that another has replaced, which only a dial can show.
	err = a.dial(ctx, address)
	if err != nil && old != nil && old.survives(ctx) {
		return nil
	}
	return err
}

// Unlink ends the links to some agents once their transfers have finished, or by force when ctx ends.
func (a *Agent) Unlink(ctx context.Context, addresses ...string) []error {
	return each(addresses, func(address string) (err error) {
		p, _ := a.peerAt(address)
		if ctx == nil {
			err = errNilContext
		} else if p != nil {
			err = p.unlink(ctx, false)
		}
		return inCall(err, "unlink %s", address)
	})
}

// ForceUnlink ends the links to some agents at once, and fails their transfers. It needs nothing from them.
func (a *Agent) ForceUnlink(addresses ...string) {
	each(addresses, func(address string) error {
		if p, _ := a.peerAt(address); p != nil {
			p.drop(errForced)
		}
		return nil
	})
}

// PeerStatus describes the link to another agent.
type PeerStatus struct {
	Address string
	link.Info
	LifelineBroken bool // the peer's death would not show at once just now
}

// Peers describes the present links, sorted by address.
func (a *Agent) Peers() (peers []PeerStatus) {
	for _, p := range a.linked() {
		d, remote := p.conn.(*remoteConn)
		peers = append(peers, PeerStatus{p.address, p.stats(), remote && d.lifeline.broken.Load()})
	}
	slices.SortFunc(peers, func(a, b PeerStatus) int { return cmp.Compare(a.Address, b.Address) })
	return peers
}

// Stats sums the counts of all links, past and present.
func (a *Agent) Stats() link.Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	total := a.past
	for _, p := range a.peers {
		total.Add(p.stats().Stats)
	}
	return total
}
