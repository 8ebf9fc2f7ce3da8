package transfer

import (
	"context"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/onesided"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// Agent serves one process's regions to its peers, and runs its transfers. It is safe for concurrent use.
type Agent onesided.Agent

func (a *Agent) impl() *onesided.Agent { return (*onesided.Agent)(a) }

// Listen starts an agent at host:port. Port 0 takes one from TUTTI_PORT_RANGE, or from the kernel. With no
// host, as in ":0", it listens on TUTTI_IFACE or everywhere. It needs a secret, from [tutti.WithSecret] or
// TUTTI_SECRET, and links only to agents that have the same.
func Listen(address string, opts ...tutti.Option) (*Agent, error) {
	options := make([]settings.Option, len(opts))
	for i, o := range opts {
		options[i] = settings.Option(o)
	}
	a, err := onesided.Listen(address, options)
	return (*Agent)(a), err
}

// Address returns the host:port by which peers link to this agent. If the agent listens on
// several IP addresses, the host is a list of them with commas, which [Agent.Link] tries in turn.
func (a *Agent) Address() string { return a.impl().Address() }

// Close ends all transfers, deregisters all regions, and unlinks. It waits 3 s at most for
// peers to agree, and frees everything whether they do or not. It may be repeated.
func (a *Agent) Close() error { return a.impl().Close() }

// Link links to the agents at some addresses, all at once, and returns a result for each. Those
// that are linked already are skipped. A link serves both ways. Each attempt ends with ctx, at once if nothing
// listens there, and after 6 s at most.
func (a *Agent) Link(ctx context.Context, addresses ...string) []error {
	return a.impl().Link(ctx, addresses...)
}

// Unlink ends the links to some agents, and returns a result for each. Transfers in progress, in both
// directions, finish first, and new ones are refused. If ctx ends meanwhile, the link is ended by
// force. Either way it is gone on return. An agent that is not linked is skipped.
func (a *Agent) Unlink(ctx context.Context, addresses ...string) []error {
	return a.impl().Unlink(ctx, addresses...)
}

// ForceUnlink ends the links to some agents at once, and fails their transfers. It needs nothing from them.
func (a *Agent) ForceUnlink(addresses ...string) { a.impl().ForceUnlink(addresses...) }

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
	for _, p := range a.impl().Peers() {
		peers = append(peers, Peer{p.Address, p.State.String(), p.Transport, p.Rails, linkStats(p.Stats)})
	}
	return peers
}

// Stats sums all the links that the agent has had, whichever end asked for them. Each that was made
// counts once more when it ends: as a success if both ends agreed, and otherwise as a failure.
func (a *Agent) Stats() tutti.LinkStats { return linkStats(a.impl().Stats()) }

func linkStats(s link.Stats) tutti.LinkStats {
	return tutti.LinkStats{
		BytesSent: s.BytesSent, BytesReceived: s.BytesReceived,
		Retries: s.Retries, Recoveries: s.Recoveries, Failovers: s.Failovers,
		Link: tutti.Timing(s.Link), Unlink: tutti.Timing(s.Unlink),
	}
}
