// Package transport is the interface between the engine and whatever moves bytes.
package transport

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Conn carries frames to and from one peer, reliably and in order.
//
// No method blocks, and none may be called concurrently. Unless it is a Lender, a Conn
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

// Socket is a Conn that a descriptor wakes. The peer of any other Conn rings
// the rank's bell instead.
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

// The dimensions of a host's staging buffer, which plans count on.
const (
	Slots      = 8         // rounds that can be staged at once, so that a root can run ahead of the other ranks
	SlotSize   = 256 << 10 // bytes that a rank can publish in a round
	Phases     = 2         // times that a rank can publish in a round
	InlineSize = 80        // bytes that share the cache line of a phase's flag
)

// Staging is where the ranks of a host show each other data without copying it
// to anyone. They go through the same numbered rounds. In each, a rank may fill
// its slot and publish it, and may read any slot that has been published. Ranks
// are numbered within the host.
type Staging interface {
	// Claim reports whether this rank's slot for round is free, or else a rank that may still read it.
	Claim(round uint64) (reader int, free bool)

	// Slot returns the start of a rank's slot for round.
	Slot(rank int, round uint64) unsafe.Pointer

	// Inline returns the tiny slot that rides with a rank's flag for a phase.
	Inline(rank int, round uint64, phase int) unsafe.Pointer

	// Publish tells the host that this rank's slot holds what a phase of round needs.
	Publish(round uint64, phase int, stamp *wire.Signature)

	// Published returns the stamp with which a rank published a phase of round, or nil if it has not.
	Published(rank int, round uint64, phase int) *wire.Signature

	// Finish says that this rank has done with round and all before it.
	Finish(round uint64)

	// Passed says that every rank is known to have finished all before round, which spares Claim a look.
	Passed(round uint64)
}

// Anyone arms a Bell for news from any rank.
const Anyone = -1

// Doorbell wakes a sleeping rank. The sleeper arms it, looks once more for work,
// and then sleeps; a waker publishes its work and then rings. So one of the two
// always sees the other.
type Doorbell interface {
	// Arm announces a sleep that only news from one rank of the host, or Anyone, should end.
	Arm(from int)

	// Sleep waits for at most limit until the bell rings or one of sockets is ready.
	Sleep(limit time.Duration, sockets []unix.PollFd)

	// Disarm ends what Arm began.
	Disarm()

	// Ring wakes the owner, whatever it sleeps for. Any goroutine may call it.
	Ring()
}
