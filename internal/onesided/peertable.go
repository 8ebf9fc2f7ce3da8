package onesided

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// peerTable has the agents that this one is linked to, and what it remembers of earlier links. The agent's lock guards it.
type peerTable struct {
	peers      map[uint64]*peer         // by incarnation
	byAddress  map[string]*peer         // under each address by which a peer is known
	setupLocks map[uint64]chan struct{} // by incarnation, the link setups in progress; each is closed when its setup ends
	gone       []uint64                 // the latest incarnations known to have died or closed
	past       link.Stats               // of the links that have ended, or could not be made
}

// maxGone bounds the memory of dead peers. A handle of one that has been forgotten is "not linked" in place of "stale".
const maxGone = 4096

func newPeerTable() peerTable {
	return peerTable{
		peers:      make(map[uint64]*peer),
		byAddress:  make(map[string]*peer),
		setupLocks: make(map[uint64]chan struct{}),
	}
}

// add enters a new link in the table, reports it to the application, and starts its progress thread.
func (a *Agent) add(p *peer, began time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	p.setupTiming.Record(true, began)
	a.peers[p.info.Incarnation] = p
	a.addAddress(p, p.info.Address)
	a.addAddress(p, p.address)
	if len(p.info.dialAt) == 1 { // a program may know the peer by this one of its IP addresses
		a.addAddress(p, p.info.dialAt[0].String())
	}
	a.events.add(Event{Kind: Linked, Peer: p.address})
	go p.run()
}

// addAlias enters a peer under one more address, unless its link has ended.
func (a *Agent) addAlias(p *peer, address string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.peers[p.info.Incarnation] == p {
		a.addAddress(p, address)
	}
}

// addAddress enters a peer under an address. The caller holds the agent's lock.
func (a *Agent) addAddress(p *peer, address string) {
	a.byAddress[address] = p
	if !slices.Contains(p.aliases, address) {
		p.aliases = append(p.aliases, address)
	}
}

// remove takes a link that has ended out of the table, and reports it to the application.
// Gone says that its agent will not be back.
func (a *Agent) remove(p *peer, gone bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.peers, p.info.Incarnation)
	for _, address := range p.aliases {
		if a.byAddress[address] == p {
			delete(a.byAddress, address)
		}
	}
	if gone {
		a.gone = append(a.gone[max(len(a.gone)+1-maxGone, 0):], p.info.Incarnation)
	}
	stats := p.stats().Stats
	stats.Unlink.Record(p.cause == nil, p.unlinkBegan)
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

// peerAt returns the peer that is linked at an address.
func (a *Agent) peerAt(address string) (*peer, error) {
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
func (a *Agent) ownerOf(ref *regionRef) (*peer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch p := a.peers[ref.incarnation]; {
	case a.closed:
		return nil, ErrClosed
	case p != nil:
		return p, nil
	case ref.incarnation == a.info.Incarnation:
		return nil, invalid("the handle is of this agent's own region")
	case a.byAddress[ref.address] != nil || slices.Contains(a.gone, ref.incarnation):
		return nil, staleAgent(ref.address)
	}
	return nil, errUnlinked
}

// lockSetup waits until no other setup with a peer is in progress, and keeps others out until release is called.
func (a *Agent) lockSetup(ctx context.Context, incarnation uint64) (release func(), err error) {
	own := make(chan struct{})
	for {
		a.mu.Lock()
		other := a.setupLocks[incarnation]
		if other == nil {
			a.setupLocks[incarnation] = own
		}
		a.mu.Unlock()
		if other == nil {
			return func() {
				a.mu.Lock()
				defer a.mu.Unlock()
				delete(a.setupLocks, incarnation)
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

// currentPeer returns the link to a peer, or nil if there is none. If the link is ending, it waits for that and returns nil.
func (a *Agent) currentPeer(ctx context.Context, incarnation uint64) (*peer, error) {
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
		return nil, errUnlinking
	}
}
