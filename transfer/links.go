package transfer

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti"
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

// Peer describes the link to another agent.
type Peer struct {
	Address   string
	State     string   // ready, recovering or unlinking; for a moment, closed or failed
	Transport string   // shm, rdma or tcp
	Rails     []string // the local RDMA ports in use, as device:port
	Stats     tutti.LinkStats
}

// Peers describes the present links, by address.
func (a *Agent) Peers() (peers []Peer) {
	for _, p := range a.linked() {
		info := p.stats()
		peers = append(peers, Peer{p.address, info.State.String(), info.Transport, info.Rails, publish(info.Stats)})
	}
	slices.SortFunc(peers, func(a, b Peer) int { return cmp.Compare(a.Address, b.Address) })
	return peers
}

// Stats sums all the links that the agent has had, whichever end asked for them. Each that was made
// counts once more when it ends: as a success if both ends agreed, and otherwise as a failure.
func (a *Agent) Stats() tutti.LinkStats {
	a.mu.Lock()
	defer a.mu.Unlock()
	total := a.past
	for _, p := range a.peers {
		total.Add(p.stats().Stats)
	}
	return publish(total)
}

func publish(s link.Stats) tutti.LinkStats {
	return tutti.LinkStats{
		BytesSent: s.BytesSent, BytesReceived: s.BytesReceived, Retries: s.Retries, Recoveries: s.Recoveries, Failovers: s.Failovers,
		Link: tutti.Timing(s.Link), Unlink: tutti.Timing(s.Unlink),
	}
}
