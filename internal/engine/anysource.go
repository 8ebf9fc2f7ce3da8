package engine

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// AnySource is the Peer of a Recv that takes a message from any rank, until a message has matched it.
const AnySource = operation.AnySource

// A receive from any source, or wildcard, belongs to no peer until it is matched. From then on it is an ordinary
// receive from its sender. While one is posted, the driver reads every link. It asks only for the links in
// shared memory, which cost nothing to make. A rank on another host dials when it has something to send.

// wildcards is the driver's state for such receives.
type wildcards struct {
	posted     index // by tag
	next       int   // where in Engine.linked the next search of early messages begins
	hostLinked bool  // the links to this host's ranks have been asked for
	senders    []int // what possibleSenders returns; nil until it is needed, and again after a departure
}

func (e *Engine) startRecvAny(t *transfer) {
	w, key := &e.wildcards, matchKey(&t.header)
	// Each search begins after the last sender, so that one peer's backlog does not starve the others.
	for i := range e.linked {
		at := (w.next + i) % len(e.linked)
		p := e.linked[at]
		if p.early[tagged].count == 0 {
			continue
		}
		if early := p.early[tagged].take(key); early != nil {
			w.next = at + 1
			e.bind(p, t)
			e.deliverEarly(p, t, early)
			return
		}
	}
	w.posted.put(key, t)
	e.linkHost()
}

func (e *Engine) linkHost() {
	if e.wildcards.hostLinked {
		return
	}
	e.wildcards.hostLinked = true
	for _, rank := range e.Host {
		if rank != e.Rank {
			e.need(e.peer(rank))
		}
	}
	e.connect()
}

// bind makes a wildcard a receive from one peer.
func (e *Engine) bind(p *peer, t *transfer) {
	op := t.owner
	op.Peer = p.rank
	if op.Source != nil {
		*op.Source = p.rank
		op.Source = nil
	}
	e.open(p, t)
}

// takeWildcard returns the oldest wildcard for a tagged message, unless a receive that names its sender was posted before that.
func (e *Engine) takeWildcard(p *peer, sent *wire.Header) *transfer {
	key := matchKey(sent)
	wildcard := e.wildcards.posted.first(key)
	if wildcard == nil {
		return nil
	}
	if named := p.posted[tagged].first(key); named != nil && named.header.Seq < wildcard.header.Seq {
		return nil
	}
	e.bind(p, e.wildcards.posted.take(key))
	return wildcard
}

// receiveFromAll reads from each link that no other work has the driver read, and reports whether anything had come.
func (e *Engine) receiveFromAll() (moved bool) {
	for _, p := range e.linked {
		if p.local && p.pending == 0 && e.receive(p) {
			e.list(p)
			moved = true
		}
	}
	if len(e.sockets) == 0 {
		return moved
	}
	sys.Poll(e.interests(), 0) // one system call, where reading would take one for each socket
	for i, p := range e.sockets {
		if p.pending == 0 && (e.fds[i].Revents != 0 || p.unread) {
			moved = e.receive(p) || moved
			e.list(p) // even a read that finds no frame may have taken in something to answer
		}
	}
	return moved
}

// possibleSenders returns the other ranks that have not closed, in order. The caller must not change the list.
func (e *Engine) possibleSenders() []int {
	w := &e.wildcards
	if w.senders != nil {
		return w.senders
	}
	for rank, p := range e.peers {
		if rank != e.Rank && (p == nil || !p.departed) {
			w.senders = append(w.senders, rank)
		}
	}
	w.senders = slices.Clip(w.senders)
	return w.senders
}

// wildcardsWaitInVain reports whether one is posted and all other ranks have closed. A rank that was always alone may still send to itself.
func (e *Engine) wildcardsWaitInVain() bool {
	return e.wildcards.posted.count > 0 && e.Size > 1 && len(e.departed) == e.Size-1
}
