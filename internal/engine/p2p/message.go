package p2p

import "github.com/tutti-ccl/tutti/internal/wire"

// Message is one send or receive. Its caller fills in the exported fields, and must leave it alone while it is pending.
// The endpoint also keeps each unexpected message in one.
type Message struct {
	Header wire.Header // its Signature says which operation it belongs to; a tagged message has its tag as the Digest
	Data   []byte

	Owner    Owner    // may be nil
	Pipeline Pipeline // may be nil; it is dropped when the message completes

	// NonTemporal says that a receive is part of a result so large that it should be stored past the cache.
	NonTemporal bool

	pending bool
	next    *Message // in the one queue that it is in
	key     uint64   // by which an index finds it
	moved   int      // bytes of a rendezvous that have been sent or received
	number  uint64   // of the RTS that it has had, and later of the last frame that it has sent
}

// Owner is told what becomes of a message.
type Owner interface {
	// Matched says that a peer's message has matched this receive. The signatures are compared afterwards.
	Matched(peer int, sent *wire.Signature)
	// Completed says that the message and its buffer are the owner's again.
	Completed()
}

// Pipeline overlaps a message with the work that fills or empties its buffer, such as a copy to or from a device.
type Pipeline interface {
	// Ready reports whether the first bytes of a send's buffer are in place.
	Ready(bytes int) bool
	// Produced says that the first bytes of a receive's buffer are final.
	Produced(bytes int)
}

// Pending reports whether the message has started and not completed.
func (m *Message) Pending() bool { return m.pending }

func (m *Message) ready(bytes int) bool { return m.Pipeline == nil || m.Pipeline.Ready(bytes) }

// maxInRTS is the size of the largest message that travels inside its RTS. It fits in the smallest record of an
// unexpected message, and in one frame of the smallest ring in shared memory.
const maxInRTS = 128

// travelsInRTS reports whether a rendezvous would carry the data in its RTS. A send and its receive give the same answer.
func (m *Message) travelsInRTS() bool {
	return m.Header.Kind.PointToPoint() && len(m.Data) <= maxInRTS
}

// queue is a first-in, first-out list that runs through its messages, and so never allocates.
type queue struct{ head, tail *Message }

func (q *queue) push(m *Message) {
	if q.head == nil {
		q.head = m
	} else {
		q.tail.next = m
	}
	q.tail = m
}

func (q *queue) pop() *Message { return q.removeAfter(nil) }

// removeAfter removes and returns the message that follows previous, or the first if previous is nil.
func (q *queue) removeAfter(previous *Message) *Message {
	at := &q.head
	if previous != nil {
		at = &previous.next
	}
	m := *at
	*at, m.next = m.next, nil
	if m == q.tail {
		q.tail = previous
	}
	return m
}
