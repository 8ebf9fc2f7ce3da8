package p2p

import (
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A link carries two streams, which match apart from each other.
const (
	ordered = iota // the transfers of collectives, which match in order
	tagged         // Sends, which match by tag
	streams
)

func streamOf(h *wire.Header) int {
	if h.Kind.PointToPoint() {
		return tagged
	}
	return ordered
}

// peer is the traffic with one other rank, or with this rank itself.
type peer struct {
	rank     int
	conn     transport.Conn       // nil until the link is ready
	zeroCopy transport.ZeroCopier // conn, or nil if it is none
	local    bool                 // conn is in shared memory
	asked    bool                 // a link has been asked for
	broken   error                // why there is no usable link
	departed bool                 // the peer has closed, and all that it sent has arrived
	draining bool                 // this rank is closing, and may send nothing more
	active   bool                 // the peer is in Endpoint.active
	pending  int                  // messages that have not completed

	// Flow control.
	maxEager [streams]int // bytes in the largest eager message
	window   int          // the credit that each end starts with
	credit   int          // what this end may still spend
	owed     int          // credit that this end has yet to return

	// Sending. An eager send goes from unsent to unreleased. A rendezvous goes by way of awaitingCTS and cleared.
	unsent      queue
	awaitingCTS index // by the number of the RTS
	cleared     queue
	unreleased  queue       // messages that complete once the link has released their last frame
	sentChunks  []sentChunk // those of pipelines, in order
	sentRTS     uint64      // how many RTS frames have been sent
	frames      uint64      // how many frames the link has taken
	released    uint64      // how many of those it has released
	control     wire.Header // room for the header of a frame that belongs to no Message

	// Matching, by matchKey.
	posted     [streams]index // receives that wait for a message
	unexpected [streams]index // messages that wait for a receive

	// Receiving.
	receivedRTS     uint64   // how many RTS frames have come
	awaitingData    queue    // receives that have matched an RTS, in the order in which their data will come
	firstNeedingCTS *Message // the first of those whose CTS has yet to be sent
	filled          queue    // receives that got their data from an RTS, and whose CTS has yet to be sent
	batchedCTS      int      // CTS frames that the link has taken since it was last flushed
	inbound         inboundFrame
	deferred        bool // the next frame is eager, and had no receive when it was last seen
	unread          bool // the link may hold frames that no poll would show
}

// send queues a frame, or reports false if the link has no room for it yet.
func (p *peer) send(header *wire.Header, payload []byte) bool {
	if !p.conn.Send(header, payload) {
		return false
	}
	p.frames++
	return true
}

// sendPart is send for a part of a message's data.
func (p *peer) sendPart(m *Message, part []byte) bool {
	if m.Mirror == nil {
		return p.send(&m.Header, part)
	}
	if !p.zeroCopy.SendMirrored(&m.Header, part, m.Mirror) {
		return false
	}
	p.frames++
	return true
}

// complete gives a message back to its owner, who may reuse it at once.
func (p *peer) complete(m *Message) {
	m.pending = false
	m.Data, m.Pipeline, m.Mirror = nil, nil, nil
	p.pending--
	if m.Owner != nil {
		m.Owner.Completed()
	}
}
