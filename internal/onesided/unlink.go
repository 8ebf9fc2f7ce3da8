package onesided

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// departure is how far a link is on its way out. Each end says that it will open no more flows. When both have, and
// all flows have ended, each waits until the other has what it sent, and closes.
type departure struct {
	leaving, peerLeaving bool
	peerClosing          bool
	leftAt               time.Time
	settling             bool // nothing more is sent
	lost                 bool // the route broke, which may be the peer's death
}

// inquestLimit bounds a dial that asks whether a peer is there. It is enough for a handshake between continents.
const inquestLimit = 500 * time.Millisecond

var (
	errAgreed  = errors.New("both ends agreed")
	errLeaving = fmt.Errorf("%w: the link is being unlinked", ErrNotLinked)
	// errHungUp is the orderly end of a connection that carries no data, which no firewall forges.
	errHungUp = errors.New("it closed its socket")
	// errDisowned says that an agent answers at the peer's address, and does not know the link.
	errDisowned = errors.New("it does not know the link")
	errForced   = errors.New("it was unlinked by force")
)

func (p *peer) leave(closing bool) {
	switch {
	case closing:
		p.tellCount(leaveFrame, 0, 1)
	case !p.leaving:
		p.tell(leaveFrame, 0, nil)
	}
	if !p.leaving {
		p.leaving, p.leftAt = true, time.Now()
		p.ending.Store(true)
	}
}

// review ends a link that has drained or broken. All that has come has been read.
func (p *peer) review() {
	drained := p.peerLeaving && len(p.flows) == 0
	p.settling = p.settling || drained && len(p.lookups) == 0 && len(p.control) == 0
	if p.settling && p.route.Drain() {
		p.fail(errAgreed)
	} else if err := p.route.Err(); err != nil {
		if header, _ := p.route.Peek(); header != nil {
			return // it came just before the end
		}
		if p.lost = !drained; drained {
			err = errAgreed
		}
		p.fail(err)
	}
}

// finish frees all that the link holds, and tells everyone who waits for it.
func (p *peer) finish() {
	p.ending.Store(true)
	p.leaving = true
	p.mailbox.Seal()
	p.mailbox.Drain()
	p.ticker.Stop()
	flows := slices.Collect(maps.Values(p.flows))
	for _, f := range flows { // first, since a Revoke may be waiting
		f.release(true)
	}
	p.route.Close()
	p.returnStaging()
	if p.leftAt.IsZero() {
		p.leftAt = time.Now()
	}

	gone := p.peerClosing
	switch {
	case errors.Is(p.err, errAgreed):
	case p.lost && p.inquest():
		p.cause, gone = describe(fmt.Sprintf("the agent at %s has died, so its handles are stale", p.address), ErrNotLinked, ErrStale), true
	case p.lost && (errors.Is(p.err, errDisowned) || errors.Is(p.err, errHungUp)):
		p.cause = fmt.Errorf("%w: the agent at %s has dropped the link", ErrNotLinked, p.address)
	case p.lost:
		p.cause = fmt.Errorf("%w: the link to %s broke: %w", ErrNotLinked, p.address, p.err)
	default:
		p.cause = fmt.Errorf("%w: the agent at %s: %w", ErrNotLinked, p.address, p.err)
	}
	p.agent.remove(p, gone)
	for _, f := range flows {
		if f.request != nil {
			f.conclude(f.inDoubt(cmp.Or(f.cause, p.ended())))
		}
	}
}

// inquest reports whether the peer is known to be gone: another agent has its address, or it has
// hung up and nothing listens there. A refusal alone proves nothing, since a firewall may have sent it.
func (p *peer) inquest() bool {
	ctx, cancel := context.WithTimeout(p.agent.life, inquestLimit)
	defer cancel()
	incarnation, err := p.successor(ctx)
	if err != nil {
		return socket.Refused(err) && errors.Is(p.err, errHungUp)
	}
	return incarnation != p.card.Incarnation
}

// successor returns the incarnation of the agent that is at the peer's address now, which may be the peer's own.
func (p *peer) successor(ctx context.Context) (uint64, error) {
	conn, theirs, err := p.agent.call(ctx, p.agent.wayTo(p.card.at[0]))
	if err != nil {
		return 0, err
	}
	_ = conn.Close()
	if theirs.Incarnation == p.agent.card.Incarnation {
		return 0, errors.New("the address leads back to this agent")
	}
	return theirs.Incarnation, nil
}

// lasts reports whether a link is still there, after a wait in which a peer's death would have ended it.
func (p *peer) lasts(ctx context.Context) bool {
	select {
	case <-p.done:
		return false
	case <-ctx.Done():
		return false
	case <-time.After(inquestLimit):
		return !p.ending.Load()
	}
}

// verdict waits for the link's end, and returns it as the error of whatever needed the link.
func (p *peer) verdict() error {
	<-p.done
	return p.ended()
}

func (p *peer) ended() error {
	switch {
	case p.cause != nil:
		return p.cause
	case p.peerClosing:
		return staleAgent(p.address)
	}
	return fmt.Errorf("%w: the agent at %s has been unlinked", ErrNotLinked, p.address)
}

func staleAgent(address string) error {
	return describe(fmt.Sprintf("the handle is stale: the agent that was at %s is gone", address), ErrStale, ErrNotLinked)
}

// unlink ends the link by agreement, or by force once ctx ends.
func (p *peer) unlink(ctx context.Context, closing bool) error {
	p.post(func() { p.leave(closing) })
	select {
	case <-p.done:
	case <-ctx.Done():
		p.drop(fmt.Errorf("%w: %w", errForced, ctx.Err()))
	}
	return p.cause
}

func (p *peer) drop(why error) {
	p.post(func() { p.fail(why) })
	<-p.done
}

// forget has the peer drop what it holds of a region that is being deregistered.
func (p *peer) forget(r *Region) {
	// A read that the peer began before it heard would break the link's path if the keys were gone. A round trip is after any such.
	const grace = 100 * time.Millisecond
	var answer chan *outcome
	if r.mem.IsPinned() && p.route.describe().Transport == "rdma" && r.interrupted.Load() {
		answer = make(chan *outcome, 1)
	}
	posted := p.post(func() {
		if key, unmap := p.route.rma().Revoke(r.mem); unmap {
			p.tell(forgetFrame, key, nil)
		}
		if answer != nil {
			p.ask("", answer)
		}
	})
	if posted && answer != nil {
		select {
		case <-answer:
		case <-time.After(grace):
		}
	}
}

// usable reports whether the link works, as far as can be told without a word from the peer.
func (p *peer) usable() bool {
	answer := make(chan bool, 1)
	return p.post(func() {
		p.route.inspect()
		p.route.Peek()
		answer <- p.err == nil && !p.leaving && p.route.Err() == nil && p.route.describe().State == link.Ready
	}) && <-answer
}
