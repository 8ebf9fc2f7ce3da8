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

// A large payload can be lent: its frame only says where it lies, and the receiver has the
// kernel copy it from the sender's memory. That is one copy, where the ring takes two.
//
// After the payload, in the same system call, the receiver reads the sender's pledge: a random
// word that it changes before it takes a buffer back. So no read succeeds that came too
// late, or that found another process under a dead one's number.
//
// If the read fails, or the sender tires of waiting for it, the payload follows in pieces through
// the ring. To leave room for that, nothing else is sent while a loan is open.

const (
	// minLoan is the size from which the second copy costs more than the system call.
	minLoan = 8 << 10
	maxLoan = 4 << 20
	// loanTerm is how long a sender waits for a read, if the ring could hold the payload. It is less than a rank yields for.
	loanTerm = 100 * time.Microsecond
)

// loan is the payload of a frame that is marked so.
type loan struct {
	data, size       uint64
	pledgeAt, pledge uint64 // the pledge is 0 if the pieces follow in any case
	process, space   uint64 // space is the namespace of process IDs
}

const loanSize = int(unsafe.Sizeof(loan{}))

var pidSpace = sync.OnceValue(func() uint64 {
	var stat unix.Stat_t
	_ = unix.Stat("/proc/self/ns/pid", &stat) // the pledge would catch what that lets through
	return stat.Ino
})

// lending is the sender's side of a connection's loans.
type lending struct {
	lends     bool
	pledge    atomic.Uint64 // 0 once the peer has refused a loan
	terms     loan
	lent      []byte // what the peer has yet to get
	since     time.Time
	piecemeal bool
}

// borrowing is the receiver's.
type borrowing struct {
	borrowed loan // of size 0 unless the peeked frame is one
	tried    bool
	got      int // bytes of it
	vector   []unix.Iovec
	found    uint64 // where the pledge should be
}

// EnableSingleCopy lets the connection lend large payloads.
func (c *Conn) EnableSingleCopy() {
	c.lends, c.terms = true, loan{pledgeAt: uint64(uintptr(unsafe.Pointer(&c.pledge))), process: uint64(os.Getpid()), space: pidSpace()}
	c.pledge.Store(wire.Random() | 1)
}

// MaxBuffered implements transport.Lender.
func (c *Conn) MaxBuffered() int { return c.ringPayload() }

// Revoke implements transport.Lender.
func (c *Conn) Revoke() {
	c.pledge.Store(0)
	c.lent = nil
}

func (c *Conn) lend(header *wire.Header, payload []byte) bool {
	l := &c.terms
	l.data, l.size, l.pledge = uint64(uintptr(startOf(payload))), uint64(len(payload)), c.pledge.Load()
	if !c.write(markLoan, header, [][]byte{unsafe.Slice((*byte)(unsafe.Pointer(l)), loanSize)}, false) {
		return false
	}
	c.lent, c.since, c.piecemeal = payload, time.Now(), l.pledge == 0
	return true
}

// repaid does what it can for an open loan, and reports whether there is none.
func (c *Conn) repaid() bool {
	if c.lent != nil && !c.piecemeal {
		switch receiver := c.out.receiver; {
		case receiver.consumed.Load() != c.out.position:
			if len(c.lent) > len(c.out.data)/2 || time.Since(c.since) < loanTerm {
				return false
			}
			c.pledge.Add(2)
		case receiver.refused.Load() == c.out.position:
			c.pledge.Store(0)
		default:
			c.lent = nil
		}
		c.piecemeal = true
	}
	for len(c.lent) > 0 {
		piece := c.lent[:min(len(c.lent), c.ringPayload())]
		if !c.write(markPiece, new(wire.Header), [][]byte{piece}, false) {
			return false
		}
		c.lent = c.lent[len(piece):]
	}
	c.lent = nil
	return true
}

// borrow is read, for a loan.
func (c *Conn) borrow(parts [][]byte) (moved int, done bool) {
	if !c.tried {
		if c.tried = true; c.fetch(parts) {
			moved, c.got = c.size, c.size
		} else {
			c.in.receiver.refused.Store(c.in.position + uint64(footprint(loanSize)))
		}
		c.consume(loanSize)
	}
	for c.got < c.size {
		mark, size := c.next()
		if mark == 0 {
			return moved, false
		}
		if mark != markPiece || size > c.size-c.got {
			c.err = errCorrupt
			return moved, false
		}
		scatter(parts, c.got, c.in.payload(c.in.position, size))
		moved, c.got = moved+size, c.got+size
		c.consume(size)
	}
	c.borrowed.size, c.tried, c.got = 0, false, 0
	return moved, true
}

func scatter(parts [][]byte, skip int, data []byte) {
	for _, part := range parts {
		data = data[copy(part[min(skip, len(part)):], data):]
		skip = max(skip-len(part), 0)
	}
}

func (c *Conn) fetch(parts [][]byte) bool {
	l := &c.borrowed
	if l.pledge == 0 || l.space != pidSpace() || c.in.cell(c.in.position+uint64(footprint(loanSize))).mark.Load() != 0 {
		return false // in the last case the pieces have begun to come
	}
	for _, part := range parts {
		c.vector = append(c.vector, unix.Iovec{Base: unsafe.SliceData(part), Len: uint64(len(part))})
	}
	c.vector = append(c.vector, unix.Iovec{Base: (*byte)(unsafe.Pointer(&c.found)), Len: 8})
	remote := [...]uint64{l.data, l.size, l.pledgeAt, 8}
	n, _, _ := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(l.process),
		uintptr(unsafe.Pointer(&c.vector[0])), uintptr(len(c.vector)), uintptr(unsafe.Pointer(&remote)), 2, 0)
	clear(c.vector)
	c.vector = c.vector[:0]
	return uint64(n) == l.size+8 && c.found == l.pledge
}
