package tcp

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var errClosedByPeer = errors.New("connection closed by the peer")

// inbound is the receiving half. Prefixes and small payloads come through the
// buffer, many to a system call; the rest of a large payload goes straight to its place.
type inbound struct {
	buffer     [8 << 10]byte
	start, end int  // the unread part of buffer
	emptied    bool // the last system call took all that the socket had

	current prefix
	open    bool // current has been peeked and is not read whole
	got     int  // bytes read of its payload

	read   uint64 // frames read whole
	ackDue uint64 // frames whose acknowledgement must not wait
	pinged bool   // an acknowledgement is due even if it says nothing new
	fenced bool   // the peer's fence has come
}

// Peek implements transport.Conn.
func (c *Conn) Peek() (*wire.Header, int) {
	in := &c.in
	for !in.open {
		if in.end-in.start < prefixSize {
			// After a short read another would find nothing, so let the caller act first.
			if in.emptied && in.start > 0 {
				in.emptied = false
				return nil, 0
			}
			c.fill(0)
			if in.end-in.start < prefixSize {
				return nil, 0
			}
		}
		in.start += copy(unsafe.Slice((*byte)(unsafe.Pointer(&in.current)), prefixSize), in.buffer[in.start:in.end])
		if err := c.check(&in.current); err != nil {
			c.err = fmt.Errorf("%w: %w", ErrProtocol, err)
			in.start = in.end
			return nil, 0
		}
		c.out.acknowledge(in.current.ack)
		switch {
		case in.current.number == 0:
			in.pinged = in.pinged || in.current.flags&ackNow != 0
		case in.current.flags&fence != 0:
			in.fenced = true
			in.finish()
		default:
			in.open = true
		}
	}
	return &in.current.header, int(in.current.size)
}

func (c *Conn) check(p *prefix) error {
	bare := p.number == 0
	switch {
	case !bare && p.number != c.in.read+1:
		return fmt.Errorf("frame %d came after frame %d", p.number, c.in.read)
	case p.size > transport.MaxStreamPayload || p.size > 0 && (bare || p.flags&fence != 0):
		return fmt.Errorf("frame %d claims %d bytes", p.number, p.size)
	case p.ack > c.out.written:
		return fmt.Errorf("frame %d was acknowledged, but only %d were sent", p.ack, c.out.written)
	}
	return nil
}

// Read implements transport.Conn.
func (c *Conn) Read(dst []byte) (int, bool) { return c.ReadParts([][]byte{dst}) }

// ReadParts implements transport.Vectored.
func (c *Conn) ReadParts(parts [][]byte) (int, bool) {
	in := &c.in
	before, skip := in.got, in.got
	lacking := 0 // bytes that are not in the buffer
	for _, part := range parts {
		part, skip = skipBytes(part, skip)
		buffered := copy(part, in.buffer[in.start:in.end])
		in.start += buffered
		in.got += buffered
		if buffered < len(part) {
			c.vector = append(c.vector, iovec(part[buffered:]))
			lacking += len(part) - buffered
		}
	}
	if lacking > 0 {
		in.got += c.fill(lacking)
	}
	moved := in.got - before
	return moved, in.finishIfWhole()
}

// finishIfWhole reports whether all of the current frame has been read, and then finishes it.
func (in *inbound) finishIfWhole() bool {
	whole := in.got == int(in.current.size)
	if whole {
		in.finish()
	}
	return whole
}

// finish counts the current frame as read.
func (in *inbound) finish() {
	in.open = false
	in.got = 0
	in.read++
	if in.current.flags&ackNow != 0 {
		in.ackDue = in.read
	}
}

// fill reads into the vector, which has room for that many bytes, and then into the buffer. It returns how much the vector got.
func (c *Conn) fill(room int) int {
	in := &c.in
	if c.err != nil {
		c.dropVector()
		return 0
	}
	in.start, in.end = 0, copy(in.buffer[:], in.buffer[in.start:in.end])
	c.vector = append(c.vector, iovec(in.buffer[in.end:]))
	var n int
	n, c.err = c.transfer(false)
	if n == 0 {
		return 0
	}
	c.received += uint64(n)
	in.end += max(n-room, 0)
	in.emptied = in.end < len(in.buffer)
	return min(n, room)
}
