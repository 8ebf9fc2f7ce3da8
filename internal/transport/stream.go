package transport

import (
	"context"
	"errors"
	"net"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Provider makes one rank's streams over a transport between hosts that is faster than TCP, such as RDMA.
// It is all that such a transport implements: framing, acknowledgements, recovery and failover come from packages tcp and link.
//
// A Provider is safe for concurrent use.
type Provider interface {
	// Kind identifies the transport.
	Kind() kind.Kind

	// Ready reports whether this end has a port that is up. A link on TCP then tries to make a stream now and then.
	Ready() bool

	// Negotiate makes a stream with a peer that calls it at the other end of socket. It may block until the socket is closed.
	// Once ctx has ended, which must have a deadline, it settles for what works so far.
	// If the transport does not work between the two, both return an *UnusableError, and leave nothing unread on the socket.
	Negotiate(ctx context.Context, socket net.Conn, terms Terms) (Stream, error)

	// ReachesGPU returns nil if streams on the rank's own ports could use its GPU's memory in place, and otherwise why not.
	ReachesGPU() error

	// Close releases what the streams share, once they have all been closed.
	Close()
}

// Terms are one end's conditions for a new stream.
type Terms struct {
	Peer   int
	Dialed bool // true at exactly one end
	// Veto, unless it is nil, has this end take part only to tell its peer that this is why there will be no stream.
	Veto error
	// MinGrade is the least grade of a stream that is worth making.
	MinGrade int
	// Urgent says that data is waiting for a link that has lost its path, so that a stream soon is better than the best one.
	Urgent bool
	// Wake is called from any goroutine when the stream has failed in a way that its descriptor would not show. It must not block.
	Wake func()
}

// UnusableError says why two ranks have no stream, although the socket between them is fine.
type UnusableError struct {
	Kind   kind.Kind
	Reason string
}

func (e *UnusableError) Error() string { return "no " + e.Kind.Title() + " path: " + e.Reason }

// MaxStreamPayload is the size of the largest frame's payload on a stream. A receiver fetches one frame at a time,
// so a frame must take much longer than a round trip. This one takes 84 µs at 400 Gbit/s.
const MaxStreamPayload = 4 << 20

// Stream is a reliable, ordered stream of bytes that runs beside a link's TCP socket and carries the frames in its place.
// The socket stays open, only to show when the peer has given the stream up.
//
// No method blocks, and none may be called concurrently.
type Stream interface {
	// Write and Read move as many bytes as they can, and return that number. They may change the slices in parts.
	//
	// A stream may use [memory.Registered] memory in place. Such a part of a Write must stay unchanged until the peer has read it.
	// If the first part of a Read is such memory, the next Read must begin with what is left of that part.
	Write(parts [][]byte) int
	Read(parts [][]byte) int

	// SendsInPlace reports whether Write would leave a part where it is, for the peer to read.
	SendsInPlace(part []byte) bool
	// HoldsBuffers reports whether an adapter may still touch memory that was given to the stream. Close stops that.
	HoldsBuffers() bool
	// Copied returns how many bytes the CPU has copied into and out of the stream's own memory. It outlasts Close.
	Copied() uint64

	// ReachesDevice reports whether WriteDevice and ReadMirrored may be given some registered device memory.
	ReachesDevice(part []byte) bool
	// WriteDevice is Write for device memory, and takes all of it or nothing.
	WriteDevice(part []byte) int
	// ReadMirrored is Read into a buffer that has a place in host memory and one on the GPU. It says where the bytes went.
	ReadMirrored(host, device []byte) (read int, onDevice bool)

	// Err returns what broke the stream, or nil.
	Err() error

	// Stalled reports whether the network has yet to acknowledge the probe that an earlier call sent. Otherwise it sends one.
	// The peer's adapter answers a probe by itself, so this tells a path that is congested or dead from a peer that is silent.
	Stalled() bool
	// IsBeingRead reports whether the peer has yet to fetch some of this end's data. This end cannot see how fast that goes.
	IsBeingRead() bool

	// Watch has the descriptor that Arm returns also become readable when socket does.
	Watch(socket int) error

	// Arm prepares for a sleep. It returns a descriptor that becomes readable when there is something
	// to read or, if writing is set, room to write. Ready reports that this is so already.
	Arm(writing bool) (fd int, ready bool)

	// Rails names the local ports that the stream uses. There is at least one.
	Rails() []string

	// Grade says how well the stream's rails suit its two ends, from 1 up, and what the grade would be if all ports worked.
	Grade() (grade, best int)

	// Degraded returns why the stream does without some rail, or nil.
	Degraded() error

	// Close releases the stream.
	Close()
}

// Registrar is a Provider whose streams are RemoteReaders.
type Registrar interface {
	// Pin pins registered memory whole, so that it can be the source or the destination of one-sided reads until it is deregistered.
	Pin(m *memory.Registered) (Registration, error)
}

// Registration is memory that a Registrar has pinned. Once that is deregistered, a peer's read of it fails that peer's stream.
type Registration interface {
	// Remote returns what a peer needs to read the memory through some of this end's rails.
	Remote(rails []string) *RemoteMemory
}

// RemoteMemory describes a Registration to a peer.
type RemoteMemory struct {
	Address uint64
	Keys    []RemoteKey
}

// RemoteKey gives access to registered memory through one device.
type RemoteKey struct {
	Device string
	Value  uint64
}

// Fields implements wire.Message.
func (r *RemoteMemory) Fields(c *wire.Codec) {
	wire.Number(c, &r.Address)
	wire.List(c, &r.Keys, func(c *wire.Codec, k *RemoteKey) {
		c.String(&k.Device)
		wire.Number(c, &k.Value)
	})
}

// RemoteReader is a Stream that can also do one-sided reads, from the peer's registered memory straight into this end's.
// There is no one-sided write, so whatever writes an end's registered memory is that end's own to wait for or to stop.
type RemoteReader interface {
	// ReadRemote starts to read up to MaxRemotePieces pieces. It returns nil and no error if there is no room yet.
	ReadRemote(into Registration, from *RemoteMemory, pieces []memory.Piece) (PendingRead, error)
}

// MaxRemotePieces is the most pieces that one ReadRemote takes.
const MaxRemotePieces = 16

// ErrNoRail reports that a link cannot read between two memories, although it may carry frames.
var ErrNoRail = errors.New("no rail has both memories registered")

// PendingRead is the reads that one ReadRemote has started.
type PendingRead interface {
	// Done reports whether the reads have landed. After an error they may still land, until their stream is closed.
	Done() (bool, error)
}
