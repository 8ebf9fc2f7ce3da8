package onesided

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// Link links to the agents at some addresses, all at once, and returns a result for each. Those
// that are linked already are skipped. A link serves both ways. Each attempt ends with ctx, at once if nothing
// listens there, and after 6 s at most.
func (a *Agent) Link(ctx context.Context, addresses ...string) []error {
	return each(addresses, func(address string) error { return during(a.link(ctx, address), "link to %s", address) })
}

func (a *Agent) link(ctx context.Context, address string) error {
	if ctx == nil {
		return errNilContext
	}
	hosts, number, err := splitAddress(address)
	if err != nil || len(hosts) == 0 || number == 0 {
		return cmp.Or(err, errIncomplete)
	}
	old, _ := a.at(address)
	if old != nil && old.usable() {
		return nil
	}
	// A link that does not work just now may be to an agent that another has replaced, which only a dial can show.
	err = a.dial(ctx, address)
	if err != nil && old != nil && old.lasts(ctx) {
		return nil
	}
	return err
}

// Unlink ends the links to some agents, and returns a result for each. Transfers in progress, in both
// directions, finish first, and new ones are refused. If ctx ends meanwhile, the link is ended by
// force. Either way it is gone on return. An agent that is not linked is skipped.
func (a *Agent) Unlink(ctx context.Context, addresses ...string) []error {
	return each(addresses, func(address string) (err error) {
		if p, _ := a.at(address); ctx == nil {
			err = errNilContext
		} else if p != nil {
			err = p.unlink(ctx, false)
		}
		return during(err, "unlink %s", address)
	})
}

// ForceUnlink ends the links to some agents at once, and fails their transfers. It needs nothing from them.
func (a *Agent) ForceUnlink(addresses ...string) {
	each(addresses, func(address string) error {
		if p, _ := a.at(address); p != nil {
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
		d, remote := p.route.(*distant)
		peers = append(peers, PeerStatus{p.address, p.stats(), remote && d.lifeline.broken.Load()})
	}
	slices.SortFunc(peers, func(a, b PeerStatus) int { return cmp.Compare(a.Address, b.Address) })
	return peers
}

// Stats sums all the links that the agent has had, whichever end asked for them. Each that was made
// counts once more when it ends: as a success if both ends agreed, and otherwise as a failure.
func (a *Agent) Stats() link.Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	total := a.past
	for _, p := range a.peers {
		total.Add(p.stats().Stats)
	}
	return total
}
