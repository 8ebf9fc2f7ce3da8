package transport

import (
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Conn carries frames to and from one peer, reliably and in order.
//
// No method blocks, and none may be called concurrently. Unless it is a Revoker, a Conn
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

// Revoker is a Conn whose peer or adapter may use the caller's memory between calls: a payload until Flush
// has released it, and the destination of a Read until that is done.
type Revoker interface {
	// Revoke gives all such memory back at once. Nothing writes it and no read of it succeeds after that, and the Conn is of no more use.
	Revoke()
}

// SingleCopier is a Conn whose peer may read any large payload in place.
type SingleCopier interface {
	Revoker

	// MaxBuffered is the size of the largest payload that can be released before the peer has looked at it.
	MaxBuffered() int
}

// ZeroCopier is a Conn whose adapter uses registered memory in place, for as long as the Conn runs over a Stream.
type ZeroCopier interface {
	Revoker

	// MaxData is the size of the largest payload that suits the present connection. It is at least MaxPayload.
	MaxData() int

	// SendsInPlace reports whether the present connection would send a payload with no copy.
	SendsInPlace(payload []byte) bool

	// SendMirrored and ReadMirrored are Send and Read for device memory, which they are given as its place in a Mirror.
	SendMirrored(header *wire.Header, payload []byte, mirror Mirror) bool
	ReadMirrored(dst []byte, mirror Mirror) (moved int, done bool)
}

// Mirror is host memory that stands for device memory of the same size. A connection that can reach the GPU leaves
// the host memory alone. Any other goes through it, so that a link can fail over to TCP in the middle of a payload.
// Only the Conn's user calls it, from within its calls of the Conn.
type Mirror interface {
	// OnDevice returns the device memory for which a part stands.
	OnDevice(part []byte) []byte
	// CopyToHost starts to fill a part from the device. The function reports whether that is done.
	CopyToHost(part []byte) (done func() bool)
	// CopyToDevice says that data has arrived in a part, and must be copied to the device before it is used there.
	CopyToDevice(part []byte)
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
