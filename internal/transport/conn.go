package transport

import (
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Conn carries frames to and from one peer, reliably and in order.
//
// No method blocks, and none may be called concurrently. Unless it is a SingleCopier, a Conn
// touches the caller's memory only inside a call, which is what lets a failed
// operation give its buffers back at once.
type Conn interface {
	// MaxPayload is the size of the largest frame's payload.
	MaxPayload() int

	// Send queues a frame, or reports false if there is no room for it yet.
	// The payload must stay unchanged until Flush has released the frame.
	Send(header *wire.Header, payload []byte) bool

	// Flush pushes queued frames and acknowledgements out. It returns the
	// number of frames, from the first ever sent, that need nothing more from
	// the caller. Releasing one may take a call of Peek, to hear from the peer.
	Flush() (released uint64)

	// Peek returns the next frame's header and payload size, or nil if none has
	// come. The header is valid, and is returned again, until Read is done.
	Peek() (header *wire.Header, size int)

	// Read moves what has come of that frame's payload to dst, whose length is
	// the payload's. It is called with the same dst until it is done.
	Read(dst []byte) (moved int, done bool)

	// Drain reports whether all that was sent would reach the peer even if
	// this process now exited. Once it has been called, Send must not be.
	Drain() bool

	// Err returns what broke the connection, once all before it has been read.
	Err() error

	// Close releases the connection.
	Close()
}

// Socket is a Conn whose user sleeps on a file descriptor. The peer of any other Conn rings
// the rank's Doorbell instead.
type Socket interface {
	Conn

	// Interest returns the descriptor and the poll events that mean progress.
	Interest() (fd int, events int16)
}

// SingleCopier is a Conn whose peer may read a payload in place, until Flush has released it.
type SingleCopier interface {
	// MaxBuffered is the size of the largest payload that can be released before the peer has looked at it.
	MaxBuffered() int

	// Revoke gives every payload back at once. No read of one succeeds after that, and the Conn is of no more use.
	Revoke()
}

// Vectored is a Conn whose payloads may lie in many parts.
type Vectored interface {
	Conn

	// SendParts and ReadParts are Send and Read, for up to MaxParts parts that count as one
	// payload. Between two calls for one frame, ReadParts may be given other parts.
	SendParts(header *wire.Header, parts [][]byte) bool
	ReadParts(parts [][]byte) (moved int, done bool)

	// ReleaseBuffers copies what it still needs of the payloads sent so far, which are then the caller's again.
	ReleaseBuffers()
}

// MaxParts is the most parts in a payload.
const MaxParts = 256
