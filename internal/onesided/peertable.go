package onesided

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// roster is whom an agent is linked to, and was. The agent's lock guards it.
type roster struct {
	peers     map[uint64]*peer // by incarnation
	byAddress map[string]*peer
	turns     map[uint64]chan struct{} // for each peer that a meeting is being held with; closed after it
	gone      []uint64                 // the latest incarnations known to have died or closed
	past      link.Stats
}

const maxGone = 4096

func newRoster() roster {
	return roster{peers: make(map[uint64]*peer), byAddress: make(map[string]*peer), turns: make(map[uint64]chan struct{})}
}

func (a *Agent) add(p *peer, began time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	p.linking.Record(true, began)
	a.peers[p.card.Incarnation] = p
	a.name(p, p.card.Address)
	a.name(p, p.address)
	if len(p.card.at) == 1 { // a program may know the peer by this one of its IP addresses
		a.name(p, p.card.at[0].String())
	}
	a.events.add(Event{Kind: Linked, Peer: p.address})
	go p.drive()
}

func (a *Agent) alias(p *peer, address string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.peers[p.card.Incarnation] == p {
		a.name(p, address)
	}
}

func (a *Agent) name(p *peer, address string) {
	if a.byAddress[address] = p; !slices.Contains(p.aliases, address) {
		p.aliases = append(p.aliases, address)
	}
}

// remove takes a link that has ended off the roster. Gone says that its agent will not be back.
func (a *Agent) remove(p *peer, gone bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.peers, p.card.Incarnation)
	for _, address := range p.aliases {
		if a.byAddress[address] == p {
			delete(a.byAddress, address)
		}
	}
	if gone {
		a.gone = append(a.gone[max(len(a.gone)+1-maxGone, 0):], p.card.Incarnation)
	}
	stats := p.stats().Stats
	stats.Unlink.Record(p.cause == nil, p.leftAt)
	a.past.Add(stats)
	a.events.add(Event{Kind: Unlinked, Peer: p.address, Err: p.cause})
	close(p.done)
}

func (a *Agent) countFailure(began time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.past.Link.Record(false, began)
}

func (a *Agent) linked() []*peer {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.peers))
}

// at returns the peer that is linked at an address.
func (a *Agent) at(address string) (*peer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch p := a.byAddress[address]; {
	case a.closed:
		return nil, ErrClosed
	case p == nil:
		return nil, errUnlinked
	default:
		return p, nil
	}
}

var errUnlinked = fmt.Errorf("%w: call Link first", ErrNotLinked)

// ownerOf returns the peer that a handle came from.
func (a *Agent) ownerOf(ref *reference) (*peer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch p := a.peers[ref.incarnation]; {
	case a.closed:
		return nil, ErrClosed
	case p != nil:
		return p, nil
	case ref.incarnation == a.card.Incarnation:
		return nil, invalid("the handle is of this agent's own region")
	case a.byAddress[ref.address] != nil || slices.Contains(a.gone, ref.incarnation):
		return nil, staleAgent(ref.address)
	}
	return nil, errUnlinked
}

// takeTurn waits until no other meeting with a peer is being held.
func (a *Agent) takeTurn(ctx context.Context, incarnation uint64) (release func(), err error) {
	for own := make(chan struct{}); ; {
		a.mu.Lock()
		other := a.turns[incarnation]
		if other == nil {
			a.turns[incarnation] = own
		}
		a.mu.Unlock()
		if other == nil {
			return func() {
				a.mu.Lock()
				defer a.mu.Unlock()
				delete(a.turns, incarnation)
				close(own)
			}, nil
		}
		select {
		case <-other:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// settled returns the link to a peer, or nil. It waits out one that is ending.
func (a *Agent) settled(ctx context.Context, incarnation uint64) (*peer, error) {
	a.mu.Lock()
	p := a.peers[incarnation]
	a.mu.Unlock()
	if p == nil || !p.ending.Load() {
		return p, nil
	}
	select {
	case <-p.done:
		return nil, nil
	case <-ctx.Done():
		return nil, errLeaving
	}
}
