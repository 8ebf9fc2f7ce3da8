package p2p

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// This file is where a message is matched. Each peer has two queues for each stream, as in MPI:
//
//   - A receive that starts looks among the peer's unexpected messages (Recv), and is posted if none matches.
//   - A message that arrives looks among the posted receives (takePosted), and is unexpected if none matches.
//
// Either way, the pair's signatures are then compared (checkMatch).
//
// A wildcard, which is a receive from any source, belongs to no peer until a message matches it. From then on it is
// an ordinary receive from that sender. While one is posted, Receive reads every link that exists. It asks only for
// the links in shared memory, which cost nothing to make; a rank on another host dials when it has something to send.

// wildcards is the state of the receives from any source.
type wildcards struct {
	posted     index // by tag
	next       int   // where in Endpoint.linked the next search of unexpected messages begins
	hostLinked bool  // the links to the ranks of this host have been asked for
}

// matchKey is the same for a message and its receive. The transfers of collectives all have one key, and so match in order.
func matchKey(h *wire.Header) uint64 {
	if h.Kind.PointToPoint() {
		return h.Digest
	}
	return 0
}

// Recv starts a receive from a rank, or from [operation.AnySource]. It may complete before Recv returns.
func (e *Endpoint) Recv(rank int, recv *Message) {
	if rank == operation.AnySource {
		e.recvAny(recv)
		return
	}
	p := e.peer(rank)
	e.start(p, recv)
	stream, key := streamOf(&recv.Header), matchKey(&recv.Header)
	if unexpected := p.unexpected[stream].take(key); unexpected != nil {
		e.deliver(p, recv, unexpected)
	} else {
		p.posted[stream].put(key, recv)
	}
}

func (e *Endpoint) recvAny(recv *Message) {
	w, key := &e.wildcards, matchKey(&recv.Header)
	// Each search begins after the last sender, so that one peer's backlog does not starve the others.
	for i := range e.linked {
		at := (w.next + i) % len(e.linked)
		p := e.linked[at]
		if p.unexpected[tagged].count == 0 {
			continue
		}
		if unexpected := p.unexpected[tagged].take(key); unexpected != nil {
			w.next = at + 1
			e.start(p, recv)
			e.deliver(p, recv, unexpected)
			return
		}
	}
	w.posted.put(key, recv)
	e.linkHost()
}

func (e *Endpoint) linkHost() {
	if e.wildcards.hostLinked {
		return
	}
	e.wildcards.hostLinked = true
	for _, rank := range e.config.Host {
		if rank != e.config.Rank {
			e.needLink(e.peer(rank))
		}
	}
	e.connect()
}

// takePosted removes and returns the oldest receive that a peer's message matches, or returns nil.
func (e *Endpoint) takePosted(p *peer, sent *wire.Header) *Message {
	stream, key := streamOf(sent), matchKey(sent)
	if e.wildcards.posted.count > 0 && stream == tagged {
		wildcard, named := e.wildcards.posted.first(key), p.posted[tagged].first(key)
		if wildcard != nil && (named == nil || wildcard.Header.Seq <= named.Header.Seq) {
			e.start(p, e.wildcards.posted.take(key))
			return wildcard
		}
	}
	return p.posted[stream].take(key)
}

// matchBuffered matches a message that has been read into the endpoint's own memory, or queues it as unexpected.
func (e *Endpoint) matchBuffered(p *peer, buffered *Message) {
	if recv := e.takePosted(p, &buffered.Header); recv != nil {
		e.deliver(p, recv, buffered)
	} else {
		p.unexpected[streamOf(&buffered.Header)].put(matchKey(&buffered.Header), buffered)
	}
}

// checkMatch reports whether a message comes from the operation that its receive expects. If not, the endpoint halts.
func (e *Endpoint) checkMatch(p *peer, recv *Message, sent *wire.Header, size int) bool {
	if recv.Owner != nil {
		recv.Owner.Matched(p.rank, &sent.Signature)
	}
	ours, theirs := &recv.Header.Record, &sent.Record
	same := *ours == *theirs
	if ours.Kind == operation.Recv {
		same = ours.Type == theirs.Type && ours.Count == theirs.Count && ours.Direct == theirs.Direct
	}
	hasData := sent.Frame == wire.Eager || recv.travelsInRTS()
	if !same || hasData && size != len(recv.Data) {
		e.Halt()
		e.config.Mismatch(p.rank, *ours, *theirs)
		return false
	}
	return true
}

// deliver gives a receive the buffered message that it has matched: an eager one, or an RTS.
func (e *Endpoint) deliver(p *peer, recv, buffered *Message) {
	if !e.checkMatch(p, recv, &buffered.Header, len(buffered.Data)) {
		return
	}
	switch {
	case buffered.Header.Frame == wire.Eager:
		copy(recv.Data, buffered.Data)
		if recv.Mirror != nil {
			recv.Mirror.CopyToDevice(recv.Data)
		}
		p.completeEager(recv)
	case recv.travelsInRTS():
		copy(recv.Data, buffered.Data)
		recv.number = buffered.number
		if e.batchCTS(p, recv.number) {
			p.complete(recv)
		} else {
			p.filled.push(recv)
		}
	default:
		recv.number = buffered.number
		p.awaitingData.push(recv)
		if p.firstNeedingCTS == nil {
			p.firstNeedingCTS = recv
		}
	}
	e.pool.put(buffered)
}

// WildcardsOrphaned reports whether a wildcard is posted and all other ranks have closed, and which closed last.
// A rank that was always alone may still send to itself.
func (e *Endpoint) WildcardsOrphaned() (last int, orphaned bool) {
	others := e.config.Size - 1
	if e.wildcards.posted.count == 0 || others == 0 || len(e.departed) < others {
		return 0, false
	}
	return e.departed[others-1], true
}

// CancelReceives forgets every pending message, without telling its owner. They must all be tagged receives that
// no message has matched. No peer knows of those, so the links stay usable.
func (e *Endpoint) CancelReceives() {
	for _, p := range e.active {
		p.posted[tagged] = index{}
		p.pending = 0
	}
	e.wildcards.posted = index{}
}
