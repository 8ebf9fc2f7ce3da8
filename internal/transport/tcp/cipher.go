package tcp

import (
	"errors"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// cipher runs a TLS session on a socket that never blocks. Package tls survives a read that times out, but
// no write that fails. So its records go to a buffer, and it gets more only when that has been sent.
type cipher struct {
	conn    *Conn
	session *wire.TLSConn
	plain   []byte // gathers a vector, so that a prefix takes no record of its own
	records []byte
	sent    int  // of records
	holding bool // the session may have data that no poll would show
}

const sealedAtOnce = 64 << 10

func (c *cipher) unsent() bool { return c != nil && c.sent < len(c.records) }

func (c *cipher) flush() error {
	if !c.unsent() {
		return nil
	}
	n, err := c.conn.call(true, []unix.Iovec{iovec(c.records[c.sent:])})
	if c.sent += n; c.sent == len(c.records) {
		c.records, c.sent = c.records[:0], 0
	}
	return err
}

// write is Conn.call for writing.
func (c *cipher) write(parts []unix.Iovec) (n int, err error) {
	for skip := 0; ; {
		if err = c.flush(); err != nil || c.unsent() || len(parts) == 0 {
			return n, err
		}
		for c.plain = c.plain[:0]; len(parts) > 0 && len(c.plain) < sealedAtOnce; {
			rest := unsafe.Slice(parts[0].Base, parts[0].Len)[skip:]
			taken := min(len(rest), sealedAtOnce-len(c.plain))
			if c.plain, skip = append(c.plain, rest[:taken]...), skip+taken; taken == len(rest) {
				parts, skip = parts[1:], 0
			}
		}
		if _, err = c.session.Write(c.plain); err != nil {
			return n, err
		}
		n += len(c.plain)
	}
}

// read is Conn.call for reading. An error comes again in the next call.
func (c *cipher) read(parts []unix.Iovec) (n int, err error) {
	for _, part := range parts {
		for room := unsafe.Slice(part.Base, part.Len); len(room) > 0 && err == nil; {
			var got int
			got, err = c.session.Read(room)
			room, n = room[got:], n+got
		}
	}
	empty := errors.Is(err, os.ErrDeadlineExceeded)
	switch c.holding = !empty; {
	case empty || n > 0:
		return n, nil
	case errors.Is(err, io.EOF):
		return 0, errClosedByPeer
	}
	return 0, err
}

// Write takes the session's records.
func (c *cipher) Write(records []byte) (int, error) {
	c.records = append(c.records, records...)
	return len(records), nil
}

// Read gives the session what the socket has.
func (c *cipher) Read(room []byte) (int, error) {
	n, err := c.conn.call(false, []unix.Iovec{iovec(room)})
	if n == 0 && err == nil {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}
