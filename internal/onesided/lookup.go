package onesided

import (
	"cmp"
	"context"
)

// Lookup returns a handle for the region that a linked peer has under a name.
func (a *Agent) Lookup(ctx context.Context, peer, name string) (Handle, error) {
	h, err := a.lookup(ctx, peer, name)
	return h, inCall(err, "look up %q at %s", name, peer)
}

func (a *Agent) lookup(ctx context.Context, address, name string) (Handle, error) {
	switch {
	case ctx == nil:
		return Handle{}, errNilContext
	case len(name) > maxName:
		return Handle{}, errNameLength
	}
	p, err := a.peerAt(address)
	if err != nil {
		return Handle{}, err
	}
	answer := make(chan *result, 1)
	p.post(func() { p.sendLookup(name, answer) })
	select {
	case o := <-answer:
		if o == nil {
			return Handle{}, errUnlinking
		}
		if o.Found == nil {
			return Handle{}, cmp.Or(o.err(), errProtocol)
		}
		return Handle{*o.Found}, nil
	case <-p.done:
		return Handle{}, p.endError()
	case <-ctx.Done():
		return Handle{}, ctx.Err()
	}
}

// sendLookup sends a lookup, whose result comes on the channel. It closes the channel instead if the link is being unlinked.
func (p *peer) sendLookup(name string, answer chan<- *result) {
	if p.unlinking && p.err == nil {
		close(answer)
		return
	}
	id := p.newID()
	p.lookups[id] = answer
	p.queueFrame(lookupFrame, id, (*textMessage)(&name))
}

// answerLookup answers a peer's Lookup.
func (a *Agent) answerLookup(name string) *result {
	r := a.region(name)
	if r == nil {
		return resultOf(ErrUnknownRegion)
	}
	if err := r.checkLookup(); err != nil {
		return resultOf(err)
	}
	return &result{Found: &r.ref}
}
