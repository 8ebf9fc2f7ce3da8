package transport

import (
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

	// Rails returns how many rails a new stream could have now. A link that has fewer tries to make a new stream.
	Rails() int

	// Dial negotiates a stream with a peer that calls Accept at the other end of socket. Both may block until the socket is closed.
	// If the transport does not work between the two, both return an *UnusableError, and leave nothing unread on the socket.
	// An end that is given a veto takes part only to tell its peer that this is why there will be no stream.
	Dial(socket net.Conn, peer int, veto error) (Stream, error)
	Accept(socket net.Conn, peer int, veto error) (Stream, error)
}

// UnusableError says why two ranks have no stream, although the socket between them is fine.
type UnusableError struct {
	Kind   kind.Kind
	Reason string
}

func (e *UnusableError) Error() string { return "no " + e.Kind.Title() + " path: " + e.Reason }

// Stream is a reliable, ordered stream of bytes that runs beside a link's TCP socket and carries the frames in its place.
// The socket stays open, only to show when the peer has given the stream up.
//
// No method blocks, and none may be called concurrently.
type Stream interface {
	// Write and Read move as many bytes as they can, and return that number. They may change the slices in parts.
	Write(parts [][]byte) int
	Read(parts [][]byte) int

	// Err returns what broke the stream, or nil.
	Err() error

	// Watch has the descriptor that Arm returns also become readable when socket does.
	Watch(socket int) error

	// Arm prepares for a sleep. It returns a descriptor that becomes readable when there is something
	// to read or, if writing is set, room to write. Ready reports that this is so already.
	Arm(writing bool) (fd int, ready bool)

	// Rails names the local ports that the stream uses. There is at least one.
	Rails() []string

	// Degraded returns why the stream does without some rail, or nil.
	Degraded() error

	// Close releases the stream.
	Close()
}

// Registrar is a Provider whose streams are RemoteReaders.
type Registrar interface {
	// Register pins memory, which must not be empty, so that it can be the source or the destination of one-sided reads.
	Register(bytes []byte) (Registration, error)
}

// Registration is memory that a Registrar has pinned.
type Registration interface {
	// Remote returns what a peer needs to read the memory.
	Remote() *RemoteMemory

	// Close unpins the memory. A peer's read of it then fails that peer's stream.
	Close()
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
