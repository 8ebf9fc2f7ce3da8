package p2p

import (
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Message is one send or receive. Its caller fills in the exported fields, and must leave it alone while it is pending.
// The endpoint also keeps each unexpected message in one.
type Message struct {
	Header wire.Header // its Signature says which operation it belongs to; a tagged message has its tag as the Digest
	Data   []byte      // empty if the message has a Pipeline

	Owner    Owner    // may be nil
	Pipeline Pipeline // may be nil; it is dropped when the message completes

	// Mirror, unless it is nil, says that Data stands for device memory. The link must be a transport.ZeroCopier.
	Mirror transport.Mirror

	// NonTemporal says that a receive is part of a result so large that it should be stored past the cache.
	NonTemporal bool

	pending bool
	chunked bool     // the receiver has a Pipeline, so no frame may cross the end of a chunk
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

// PipelineChunk is the unit in which a Pipeline holds a message. Both ends cut it at the same
// places, so a receiver never holds memory for a chunk that its sender has only part of.
const PipelineChunk = 2 << 20

// MaxUnpiped is the size up to which a message may be eager. A message that has a Pipeline must be longer.
const MaxUnpiped = 512 << 10

// Pipeline stands in for the buffer of a long tagged message, of which only some chunks are in host memory at a time.
// It is first called once the message has been matched, so a message that waits for its peer holds no memory.
type Pipeline interface {
	// Bytes returns a send's data, or a receive's room, from an offset to the end of its chunk. It returns nil if that is not ready.
	Bytes(offset int) []byte
	// Passed says that the first bytes of the message need nothing more from the link.
	Passed(bytes int)
}

// Pending reports whether the message has started and not completed.
func (m *Message) Pending() bool { return m.pending }

// rest returns the buffer of a rendezvous from where it has got to, and whether that is ready. Only a pipeline's may not be.
// The buffer of an empty message is nil.
func (m *Message) rest() (buffer []byte, ready bool) {
	if m.Pipeline != nil {
		buffer = m.Pipeline.Bytes(m.moved)
		return buffer, buffer != nil
	}
	return m.Data[m.moved:], true
}

func (m *Message) size() int {
	if m.Pipeline != nil {
		return int(m.Header.Count) * m.Header.Type.Size()
	}
	return len(m.Data)
}

// maxInRTS is the size of the largest message that travels inside its RTS. It fits in the smallest record of an
// unexpected message, and in one frame of the smallest ring in shared memory.
const maxInRTS = 128

// travelsInRTS reports whether a rendezvous would carry the data in its RTS. A send and its receive give the same answer.
func (m *Message) travelsInRTS() bool {
	return m.Header.Kind.PointToPoint() && len(m.Data) <= maxInRTS && m.Pipeline == nil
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
