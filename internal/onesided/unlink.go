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

// unlinkState is how far a link has got in ending. Each end says that it will open no more flows. When both have said so
// and all flows have ended, each waits until the other has received what it sent, and closes.
type unlinkState struct {
	unlinking, peerUnlinking bool      // this end, and the other, will open no more flows
	peerClosing              bool      // the other agent is closing, so its handles become stale
	unlinkBegan              time.Time // when this end began to unlink
	draining                 bool      // all flows have ended, and nothing more is sent
	lost                     bool      // the connection broke, which may be the peer's death
}

// probeTimeout bounds a liveness probe: a dial that asks whether a peer is there.
// It is enough for a handshake between continents.
const probeTimeout = 500 * time.Millisecond

var (
	errAgreed    = errors.New("both ends agreed")
	errUnlinking = fmt.Errorf("%w: the link is being unlinked", ErrNotLinked)
	// errHungUp is the orderly end of a connection that carries no data, which no firewall forges.
	errHungUp = errors.New("it closed its socket")
	// errUnknownLink says that an agent answers at the peer's address, and does not know the link.
	errUnknownLink = errors.New("it does not know the link")
	errForced      = errors.New("it was unlinked by force")
)

// beginUnlink tells the peer that this end will open no more flows. Closing says that the whole agent is closing.
func (p *peer) beginUnlink(closing bool) {
	switch {
	case closing:
		p.queueCount(unlinkFrame, 0, 1)
	case !p.unlinking:
		p.queueFrame(unlinkFrame, 0, nil)
	}
	if !p.unlinking {
		p.unlinking = true
		p.unlinkBegan = time.Now()
		p.ending.Store(true)
	}
}

// checkEnd ends a link that has drained or broken. It is called after a pass in which nothing came.
func (p *peer) checkEnd() {
	drained := p.peerUnlinking && len(p.flows) == 0
	p.draining = p.draining || drained && len(p.lookups) == 0 && len(p.control) == 0
	if p.draining && p.conn.Drain() {
		p.fail(errAgreed)
	} else if err := p.conn.Err(); err != nil {
		if header, _ := p.conn.Peek(); header != nil {
			return // this frame came just before the end, and is handled first
		}
		p.lost = !drained
		if drained {
			err = errAgreed
		}
		p.fail(err)
	}
}

// finish is the progress thread's last act. It frees all that the link holds, works out why it ended, and tells
// everyone who waits for it.
func (p *peer) finish() {
	p.ending.Store(true)
	p.unlinking = true
	p.mailbox.Seal()
	p.mailbox.Drain()
	p.ticker.Stop()
	flows := slices.Collect(maps.Values(p.flows))
	for _, f := range flows { // first, since a Revoke may be waiting
		f.release(true)
	}
	p.conn.Close()
	p.returnBounceBuffers()
	if p.unlinkBegan.IsZero() {
		p.unlinkBegan = time.Now()
	}

	gone := p.peerClosing
	switch {
	case errors.Is(p.err, errAgreed):
	case p.lost && p.probeDeath():
		p.cause = errorOfKind(fmt.Sprintf("the agent at %s has died, so its handles are stale", p.address), ErrNotLinked, ErrStale)
		gone = true
	case p.lost && (errors.Is(p.err, errUnknownLink) || errors.Is(p.err, errHungUp)):
		p.cause = fmt.Errorf("%w: the agent at %s has dropped the link", ErrNotLinked, p.address)
	case p.lost:
		p.cause = fmt.Errorf("%w: the link to %s broke: %w", ErrNotLinked, p.address, p.err)
	default:
		p.cause = fmt.Errorf("%w: the agent at %s: %w", ErrNotLinked, p.address, p.err)
	}
	p.agent.remove(p, gone)
	for _, f := range flows {
		if !f.atTarget() {
			f.endAtInitiator(f.unconfirmed(cmp.Or(f.cause, p.endError())))
		}
	}
}

// probeDeath is a liveness probe. It reports whether the peer is known to be gone: another agent has its address, or it
// has hung up and nothing listens there. A refusal alone proves nothing, since a firewall may have sent it.
func (p *peer) probeDeath() bool {
	ctx, cancel := context.WithTimeout(p.agent.life, probeTimeout)
	defer cancel()
	incarnation, err := p.incarnationAtAddress(ctx)
	if err != nil {
		return socket.Refused(err) && errors.Is(p.err, errHungUp)
	}
	return incarnation != p.info.Incarnation
}

// incarnationAtAddress returns the incarnation of the agent that answers at the peer's address, which may be the peer itself.
func (p *peer) incarnationAtAddress(ctx context.Context) (uint64, error) {
	conn, theirs, err := p.agent.connect(ctx, p.agent.candidate(p.info.dialAt[0]))
	if err != nil {
		return 0, err
	}
	_ = conn.Close()
	if theirs.Incarnation == p.agent.info.Incarnation {
		return 0, errors.New("the address leads back to this agent")
	}
	return theirs.Incarnation, nil
}

// survives reports whether a link is still there, after a wait in which a peer's death would have ended it.
func (p *peer) survives(ctx context.Context) bool {
	select {
	case <-p.done:
		return false
	case <-ctx.Done():
		return false
	case <-time.After(probeTimeout):
		return !p.ending.Load()
	}
}

// awaitEnd waits for the link's end, and returns it as the error of whatever needed the link.
func (p *peer) awaitEnd() error {
	<-p.done
	return p.endError()
}

// endError returns the error for whatever needs a link that has ended.
func (p *peer) endError() error {
	switch {
	case p.cause != nil:
		return p.cause
	case p.peerClosing:
		return staleAgent(p.address)
	}
	return fmt.Errorf("%w: the agent at %s has been unlinked", ErrNotLinked, p.address)
}

func staleAgent(address string) error {
	return errorOfKind(fmt.Sprintf("the handle is stale: the agent that was at %s is gone", address), ErrStale, ErrNotLinked)
}

// unlink ends the link by agreement, or by force once ctx ends.
func (p *peer) unlink(ctx context.Context, closing bool) error {
	p.post(func() { p.beginUnlink(closing) })
	select {
	case <-p.done:
	case <-ctx.Done():
		p.drop(fmt.Errorf("%w: %w", errForced, ctx.Err()))
	}
	return p.cause
}

// drop ends the link by force, and waits for that.
func (p *peer) drop(why error) {
	p.post(func() { p.fail(why) })
	<-p.done
}

// unexport has the peer unmap a region that is being deregistered. Once it returns, the region's memory may be released.
func (p *peer) unexport(r *Region) {
	// An RDMA read that the peer began before it heard of the abort would break the link's path if the keys were gone.
	// An empty lookup serves as a round trip, after which no such read is left. A stopped peer costs only the grace.
	const grace = 100 * time.Millisecond
	var answer chan *result
	if r.mem.IsPinned() && len(p.conn.info().Rails) > 0 && r.interrupted.Load() {
		answer = make(chan *result, 1)
	}
	posted := p.post(func() {
		for _, key := range r.mem.Revoke(p.conn.rma()) {
			p.queueFrame(unmapFrame, key, nil)
		}
		if answer != nil {
			p.sendLookup("", answer)
		}
	})
	if posted && answer != nil {
		select {
		case <-answer:
		case <-time.After(grace):
		}
	}
}

// usable reports whether the link works, as far as can be told without a message from the peer.
func (p *peer) usable() bool {
	answer := make(chan bool, 1)
	posted := p.post(func() {
		p.conn.poll()
		p.conn.Peek() // which notices a connection that has broken
		answer <- p.err == nil && !p.unlinking && p.conn.Err() == nil && p.conn.info().State == link.Ready
	})
	return posted && <-answer
}
