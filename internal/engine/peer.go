package engine

import (
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A receiver can always take the next frame off a link, so a message that
// nobody wants yet never blocks those behind it. A message goes at once, in one
// frame, only if the sender has credit for the room that it may take up in the
// receiver's memory. Any other is offered, and follows when its receive has started.
//
// The receiver keeps a record of each offer, which has room for a few bytes. So a small tagged
// message rides in its offer, and its acceptance only tells the sender that it has been received.

// transfer is one message, on its way out or in.
type transfer struct {
	link[transfer]
	header  wire.Header
	data    []byte
	moved   int    // bytes of an accepted message sent or received
	number  uint64 // of the offer that it has had, and then of the last frame that it has sent
	key     uint64 // by which an index finds it
	pending bool
	owner   *pendingOp // nil within a collective
}

// ridesInOffer reports whether a message's data goes with its offer. A send and its receive give the same answer.
func (t *transfer) ridesInOffer() bool {
	return t.header.Kind.PointToPoint() && len(t.data) <= mostInOffer
}

type transfers = fifo[transfer, *transfer]

// A link carries two streams: collectives, which match in order, and tagged messages.
const (
	ordered = iota
	tagged
	streams
)

func streamOf(h *wire.Header) int {
	if h.Kind.PointToPoint() {
		return tagged
	}
	return ordered
}

// peer is the traffic with one other rank, or with this one.
type peer struct {
	rank      int
	conn      transport.Conn // nil until the link is ready
	local     bool           // conn is in shared memory
	asked     bool           // a link has been asked for
	broken    error
	departed  bool
	settling  bool         // Close has begun, and nothing more may be sent
	listed    bool         // in Engine.busy
	pending   int          // transfers that have not ended
	mostEager [streams]int // bytes in a message that goes at once
	window    int          // the credit that each end starts with

	// A send goes from unsent to unreleased, by way of offered and accepted if it is not eager.
	unsent, accepted, unreleased transfers
	offered                      index // by the offer's number
	credit                       int
	offers, frames, released     uint64
	control                      wire.Header // room for a header of this end's own making

	posted, early [streams]index // by matchKey
	expecting     transfers      // receives whose offer has been accepted
	unanswered    *transfer      // the first of those whose acceptance has yet to be sent
	filled        transfers      // receives that got their data from an offer, and have yet to accept it
	batched       int            // acceptances that the link has taken since it was last flushed
	offersSeen    uint64
	owed          int // credit to return
	inbound       inboundFrame
	passedOver    bool // the next frame was unwanted when last seen
	unread        bool // the link may hold frames that no poll would show
}

const (
	// earlyBudget bounds a rank's memory for messages that come before their receive.
	earlyBudget = 2 << 20
	minWindow   = 1 << 10
	minEarly    = 256 // covers a record's own size
	// mostInOffer fits in the smallest record, and in one frame of the smallest ring in shared memory.
	mostInOffer = 128
)

// earlyClass returns the power of two that an early message of that size takes up.
func earlyClass(size int) int { return bits.Len(uint(max(size, minEarly) - 1)) }

func creditFor(size int) int { return 1 << earlyClass(size) }

// cost is the credit that an eager message takes.
func (p *peer) cost(h *wire.Header, size int) int {
	if h.Kind.PointToPoint() {
		return creditFor(size)
	}
	return max(creditFor(size), p.window/operation.MaxLead)
}

// earlyPool recycles the records of early messages.
type earlyPool struct {
	free [bits.UintSize]transfers
	made int // bytes in records, free or not
	idle int // and in those that are free
}

func (pool *earlyPool) get(header *wire.Header, size int) *transfer {
	free := &pool.free[earlyClass(size)]
	if free.head == nil && pool.made-pool.idle > earlyBudget && size <= mostInOffer {
		// Only a flood of offers gets this far. Its records are not used again, and so need no spare room.
		return &transfer{header: *header, data: make([]byte, size)}
	}
	if free.head == nil {
		if pool.made += creditFor(size); pool.made > earlyBudget {
			*pool = earlyPool{made: pool.made - pool.idle} // records of other sizes make room
		}
		return &transfer{header: *header, data: make([]byte, size, creditFor(size))}
	}
	t := free.pop()
	t.header, t.data, pool.idle = *header, t.data[:size], pool.idle-cap(t.data)
	return t
}

func (pool *earlyPool) put(t *transfer) {
	if cap(t.data) < minEarly {
		return
	}
	if pool.made > 2*earlyBudget { // only a flood of offers gets this far
		pool.made -= cap(t.data)
		return
	}
	pool.idle += cap(t.data)
	pool.free[earlyClass(cap(t.data))].push(t)
}

func (e *Engine) peer(rank int) *peer {
	if e.peers[rank] == nil {
		window := max(earlyBudget/max(e.Size-1, 1), minWindow)
		e.peers[rank] = &peer{rank: rank, window: window, credit: window}
	}
	return e.peers[rank]
}

// need adds a peer to the next batch of links, unless it has been in one.
func (e *Engine) need(p *peer) {
	if !p.asked {
		p.asked, e.needed = true, append(e.needed, p.rank)
	}
}

func (e *Engine) connect() {
	if len(e.needed) > 0 {
		e.World.Connect(e.needed)
		e.needed = nil
	}
}

func (e *Engine) attach(p *peer, conn transport.Conn) {
	p.conn, p.asked, p.broken = conn, true, nil
	e.linked = append(e.linked, p)
	p.mostEager = [streams]int{conn.MaxPayload(), conn.MaxPayload()}
	if lender, lends := conn.(transport.SingleCopier); lends {
		p.mostEager[tagged] = lender.MaxBuffered() // a larger one would hold up those behind it until it is wanted
	}
	_, socket := conn.(transport.Socket)
	if p.local = !socket; socket {
		if e.sockets = append(e.sockets, p); len(e.sockets) == 1 {
			e.startSweeper()
		}
	}
}

func (e *Engine) list(p *peer) {
	if !p.listed {
		p.listed, e.busy = true, append(e.busy, p)
	}
}

func (e *Engine) open(p *peer, t *transfer) {
	t.pending, t.moved = true, 0
	p.pending++
	e.need(p)
	e.list(p)
}

func (e *Engine) complete(p *peer, t *transfer) {
	t.pending, t.data = false, nil
	if p.pending--; t.owner != nil {
		e.finish(t.owner)
	}
}
