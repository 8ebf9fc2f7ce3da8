package shm

import (
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// A large payload can go by single-copy rendezvous. Its frame holds only a descriptor, which says where the payload
// lies, and the receiver has the kernel copy it from the sender's memory. That is one copy, where the ring takes two.
//
// After the payload, in the same system call, the receiver reads the sender's validity cookie: a random word that the
// sender changes before it takes a buffer back. So a read fails if it came too late, or if it found another
// process under the ID of one that has died.
//
// If the read fails, or the sender stops waiting for it, the payload follows in fragments through the ring.
// To leave room for that, nothing else is sent while a rendezvous is open.
//
// Single copy is the default only on Intel processors. There it is up to three times as fast as
// two copies, while on AMD's Zen 3 it is half as fast at 32 KiB, and seldom faster at any size.

const (
	// minSingleCopy is the size from which the second copy costs more than the system call.
	minSingleCopy = 8 << 10
	// maxSingleCopy is the largest payload that one descriptor describes.
	maxSingleCopy = 4 << 20
	// readWait is how long a sender waits for the receiver's read, if the ring could hold the payload.
	// It is shorter than a waiting rank yields for, so that the sender is still awake to fall back.
	readWait = 100 * time.Microsecond
)

// descriptor is the payload of a frame that has markDescriptor. Its addresses are in the sender's memory.
type descriptor struct {
	data, size        uint64
	cookieAt, cookie  uint64 // the cookie is 0 if the fragments follow in any case
	pid, pidNamespace uint64
}

const descriptorSize = int(unsafe.Sizeof(descriptor{}))

var pidNamespace = sync.OnceValue(func() uint64 {
	var stat unix.Stat_t
	_ = unix.Stat("/proc/self/ns/pid", &stat) // after a failure, the cookie still catches a read of the wrong process
	return stat.Ino
})

// singleCopySender is the sender's side of a connection's rendezvous.
type singleCopySender struct {
	singleCopy  bool
	cookie      atomic.Uint64 // the peer's kernel reads it; 0 once a read has failed, or after Revoke
	outgoing    descriptor
	exposed     []byte    // what the peer has yet to get of the open rendezvous; nil if none is open
	exposedAt   time.Time // when its descriptor was sent
	inFragments bool      // it is going through the ring after all
}

// singleCopyReceiver is the receiver's side.
type singleCopyReceiver struct {
	incoming   descriptor // of size 0 unless the peeked frame is a rendezvous
	tried      bool       // the system call has been made for it
	got        int        // bytes of its payload
	vector     []unix.Iovec
	cookieSeen uint64 // receives the sender's cookie
}

// EnableSingleCopy lets the connection send large payloads by single-copy rendezvous.
func (c *Conn) EnableSingleCopy() {
	c.singleCopy = true
	c.outgoing = descriptor{
		cookieAt:     uint64(uintptr(unsafe.Pointer(&c.cookie))),
		pid:          uint64(os.Getpid()),
		pidNamespace: pidNamespace(),
	}
	c.cookie.Store(wire.Random() | 1) // it stays odd, and so never becomes 0 by changing
}

// MaxBuffered implements transport.SingleCopier.
func (c *Conn) MaxBuffered() int { return c.ringPayload() }

// Revoke implements transport.SingleCopier.
func (c *Conn) Revoke() {
	c.cookie.Store(0)
	c.exposed = nil
}

// sendDescriptor opens a rendezvous.
func (c *Conn) sendDescriptor(header *wire.Header, payload []byte) bool {
	d := &c.outgoing
	d.data = uint64(uintptr(startOf(payload)))
	d.size = uint64(len(payload))
	d.cookie = c.cookie.Load()
	if !c.write(markDescriptor, header, [][]byte{unsafe.Slice((*byte)(unsafe.Pointer(d)), descriptorSize)}, false) {
		return false
	}
	c.exposed = payload
	c.exposedAt = time.Now()
	c.inFragments = d.cookie == 0
	return true
}

// finishRendezvous does what the sender can for an open rendezvous, and reports whether none is left open.
func (c *Conn) finishRendezvous() bool {
	if c.exposed != nil && !c.inFragments {
		switch receiver := c.out.receiver; {
		case receiver.consumed.Load() != c.out.position: // the receiver has not got to the descriptor
			if len(c.exposed) > len(c.out.data)/2 || time.Since(c.exposedAt) < readWait {
				return false
			}
			c.cookie.Add(2)
		case receiver.refused.Load() == c.out.position: // its read failed, and so would any other
			c.cookie.Store(0)
		default:
			c.exposed = nil
		}
		c.inFragments = true
	}
	for len(c.exposed) > 0 {
		fragment := c.exposed[:min(len(c.exposed), c.ringPayload())]
		if !c.write(markFragment, new(wire.Header), [][]byte{fragment}, false) {
			return false
		}
		c.exposed = c.exposed[len(fragment):]
	}
	c.exposed = nil
	return true
}

// readRendezvous is read for a frame that holds a descriptor.
func (c *Conn) readRendezvous(parts [][]byte) (moved int, done bool) {
	if !c.tried {
		c.tried = true
		if c.readFromSender(parts) {
			moved, c.got = c.size, c.size
		} else {
			c.in.receiver.refused.Store(c.in.position + uint64(footprint(descriptorSize)))
		}
		c.consume(descriptorSize)
	}
	for c.got < c.size {
		mark, size := c.next()
		if mark == 0 {
			return moved, false
		}
		if mark != markFragment || size > c.size-c.got {
			c.err = errCorrupt
			return moved, false
		}
		scatter(parts, c.got, c.in.payload(c.in.position, size))
		moved += size
		c.got += size
		c.consume(size)
	}
	c.incoming.size = 0
	c.tried = false
	c.got = 0
	return moved, true
}

// scatter copies data into parts, after the first skip bytes of them.
func scatter(parts [][]byte, skip int, data []byte) {
	for _, part := range parts {
		data = data[copy(part[min(skip, len(part)):], data):]
		skip = max(skip-len(part), 0)
	}
}

// readFromSender copies the payload and then the cookie from the sender's memory, and reports whether the payload is valid.
func (c *Conn) readFromSender(parts [][]byte) bool {
	d := &c.incoming
	if d.cookie == 0 || d.pidNamespace != pidNamespace() {
		return false
	}
	if c.in.cell(c.in.position+uint64(footprint(descriptorSize))).mark.Load() != 0 {
		return false // the fragments have begun to come
	}
	for _, part := range parts {
		c.vector = append(c.vector, unix.Iovec{Base: unsafe.SliceData(part), Len: uint64(len(part))})
	}
	c.vector = append(c.vector, unix.Iovec{Base: (*byte)(unsafe.Pointer(&c.cookieSeen)), Len: 8})
	remote := [...]uint64{d.data, d.size, d.cookieAt, 8} // two struct iovec
	n, _, _ := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(d.pid),
		uintptr(unsafe.Pointer(&c.vector[0])), uintptr(len(c.vector)), uintptr(unsafe.Pointer(&remote)), 2, 0)
	clear(c.vector)
	c.vector = c.vector[:0]
	return uint64(n) == d.size+8 && c.cookieSeen == d.cookie
}
