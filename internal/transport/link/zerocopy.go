package link

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var errRevoked = errors.New("its buffers were taken back from the adapter")

// hasStream reports whether the link has a connection, and that has a stream.
func (l *Link) hasStream() bool { return l.connected() && l.stream != nil }

// MaxData implements transport.ZeroCopier.
func (l *Link) MaxData() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasStream() {
		return transport.MaxStreamPayload
	}
	return tcp.MaxPayload
}

// SendsInPlace implements transport.ZeroCopier.
func (l *Link) SendsInPlace(payload []byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hasStream() && l.stream.SendsInPlace(payload)
}

// SendMirrored implements transport.ZeroCopier.
func (l *Link) SendMirrored(header *wire.Header, payload []byte, mirror transport.Mirror) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || !l.conn.SendMirrored(header, payload, mirror) {
		return false
	}
	l.noteUse()
	return true
}

// ReadMirrored implements transport.ZeroCopier.
func (l *Link) ReadMirrored(dst []byte, mirror transport.Mirror) (int, bool) {
	return l.read(func() (int, bool) { return l.conn.ReadMirrored(dst, mirror) })
}

// Revoke implements transport.Revoker. Closing the stream is the one way to stop an adapter, and needs nothing from the peer.
func (l *Link) Revoke() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.hasStream() && l.stream.HoldsBuffers() {
		l.fail(errRevoked)
	}
}

// ReachDevice reports whether the links to all of some peers can use registered device memory in place, as they are now.
func (s *Set) ReachDevice(peers []int, device []byte) bool {
	for _, peer := range peers {
		if l := s.find(peer); l == nil || !l.reachesDevice(device) {
			return false
		}
	}
	return true
}

func (l *Link) reachesDevice(device []byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.hasStream() && l.stream.ReachesDevice(device)
}

// ReachesGPU returns nil if the rank's links could use its GPU's memory in place, and otherwise why not.
func (s *Set) ReachesGPU() error {
	if len(s.Providers) == 0 {
		return errors.New("RDMA is not allowed")
	}
	return s.Providers[0].ReachesGPU()
}
