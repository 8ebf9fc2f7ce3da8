package liveness

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// dialer is a peer's state for making control connections.
type dialer struct {
	dialing      bool
	dialErr      error          // of the latest dial
	reached      bool           // some dial has succeeded
	wasConnected bool           // there has been a connection, dialed by either end
	address      netip.AddrPort // one that is known to lead to the process, if any is
	pinned       bool           // the latest dial was to that address alone
}

// firstProbe bounds the first attempt to reach a process whose connection has ended, and each later one gets twice as long.
// A port that is closing may complete a connection and then forget it without a reset, and only another attempt gets the refusal.
const firstProbe = 20 * time.Millisecond

// connectFor dials if a watched channel needs a new connection.
func (p *peer) connectFor(c *channel) {
	switch {
	case p.dialing || !c.watched:
	case len(p.connections) == 0:
		if p.wasConnected || c.dialing != DialLater || c.quiet() >= c.endpoint.config.Interval {
			p.connect()
		}
	case c.awaitsDial():
		p.connect()
	case p.seemsCutOff(c.endpoint.config.Limits):
		p.disrupted = true
		p.connect()
	}
}

// seemsCutOff reports whether the process has missed enough heartbeats that a new connection is worth a try. The kernel
// doubles its wait after each lost packet, so the old one may notice the end of an outage as late again as the outage lasted.
// The old one is kept meanwhile, because a paused process will find its fate there when it wakes.
func (p *peer) seemsCutOff(limits Limits) bool {
	if p.clock-p.heardAt <= limits.redialAfter() {
		return false
	}
	if !p.sameNetwork {
		return true
	}
	// Loopback has no other path to try. Unless it has dropped packets, dialing would only add to the load that makes the process late.
	return !slices.ContainsFunc(p.connections, func(conn *connection) bool { return !sys.Retransmitting(socket.TCPConnOf(conn.socket)) })
}

// connect dials a control connection in the background. If that fails, the next tick tries again.
func (p *peer) connect() {
	p.dialing = true
	// Only the known address can show a death, since others may never answer. But it may be the one that has failed, so they take turns.
	lastPinnedFailed := p.pinned && p.dialErr != nil
	p.pinned = p.address.IsValid() && len(p.connections) == 0 && !lastPinnedFailed
	attempt := p.newAttempt(wire.Monitor)
	if p.pinned {
		attempt.at, attempt.limit, attempt.probe = p.address, attempt.limit/3, firstProbe
	}
	go func() {
		conn, err := p.dial(attempt)
		mu.Lock()
		defer unlockAndNotify()
		p.dialing, p.dialErr = false, err
		switch {
		case err == nil:
			p.reached = true
			p.addConnection(conn, true)
		case socket.Refused(err):
			p.connectForUnrefused()
		}
	}()
}

// connectForUnrefused dials again for the channels that were watched only after a refused dial had begun.
func (p *peer) connectForUnrefused() {
	for _, c := range p.channels {
		if c.refusal == nil && !c.heard {
			p.connectFor(c)
		}
	}
}

// dialAttempt describes a round of attempts to make one connection.
type dialAttempt struct {
	sponsors []*channel // in the order in which to try them
	purpose  wire.Purpose
	epoch    uint64
	at       netip.AddrPort // zero for all the process's addresses
	limit    time.Duration  // for the round
	probe    time.Duration  // for its first attempt
}

// newAttempt returns a round of attempts at all the process's addresses. Some channel must not have been retired.
//
// A connection is admitted under the route and the secret of one communicator, its sponsor, whose limits pace the attempts.
// So the first sponsor is one that the other process is known to have. Of those it is the one that will fail soonest,
// unless it is too late for that one, since a tiny limit might leave no time for a handshake.
func (p *peer) newAttempt(purpose wire.Purpose) dialAttempt {
	var sponsors []*channel
	for _, c := range p.channels {
		if !c.retired {
			sponsors = append(sponsors, c)
		}
	}
	preference := func(c *channel) int {
		switch {
		case c.refusal != nil:
			return 3
		case c.quiet() > c.endpoint.config.Limits.Silence:
			return 2
		case !c.heard:
			return 1
		}
		return 0
	}
	slices.SortFunc(sponsors, func(a, b *channel) int {
		return cmp.Or(preference(a)-preference(b), cmp.Compare(a.endpoint.config.Limits.Repairable, b.endpoint.config.Limits.Repairable))
	})
	limit := sponsors[0].endpoint.config.Limits.dialLimit()
	return dialAttempt{sponsors: sponsors, purpose: purpose, limit: limit, probe: limit}
}

// dial makes a connection. It is called without the lock, and reports the refusal of a control connection to the channels
// that it concerns. If the other process has closed the sponsor, that says nothing about the rest, so they are tried in turn.
func (p *peer) dial(d dialAttempt) (conn net.Conn, err error) {
	ctx, cancel := context.WithTimeout(p.ctx, d.limit)
	defer cancel()
	for sponsors := d.sponsors; len(sponsors) > 0; {
		conn, err = sponsors[0].dial(ctx, d)
		if !socket.Refused(err) {
			break
		}
		refused := len(sponsors)
		if errors.Is(err, wire.ErrUnauthenticated) {
			refused = 1
		}
		if d.purpose == wire.Monitor {
			p.reportRefusal(sponsors[:refused], err)
		}
		sponsors = sponsors[refused:]
	}
	return conn, err
}

func (p *peer) reportRefusal(channels []*channel, err error) {
	mu.Lock()
	defer unlockAndNotify()
	for _, c := range channels {
		p.refuse(c, err)
	}
}

func (c *channel) dial(ctx context.Context, d dialAttempt) (net.Conn, error) {
	probe := d.probe
	return socket.Retry(ctx, func() (net.Conn, error) {
		attempt, cancel := context.WithTimeout(ctx, probe)
		defer cancel()
		probe = min(2*probe, d.limit)
		return c.endpoint.config.Dial(attempt, c.rank, d.purpose, d.epoch, d.at)
	})
}

// learnAddress notes the path of a connection on which the process has been heard.
func (p *peer) learnAddress(conn *connection) {
	remote := conn.socket.RemoteAddr().(*net.TCPAddr).AddrPort()
	source := slices.IndexFunc(p.addresses, func(a netip.AddrPort) bool { return a.Addr() == remote.Addr().Unmap() })
	if conn.dialed {
		p.address = remote
	} else if source >= 0 {
		p.address = p.addresses[source]
	}
}
