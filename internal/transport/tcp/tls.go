package tcp

import (
	"errors"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// cipher runs a TLS session on a socket that never blocks. Package crypto/tls survives a read that times out, but not
// a write that fails. So the session writes its records to a buffer, and gets more to encrypt only when that has been sent.
type cipher struct {
	conn    *Conn
	session *wire.TLSConn
	plain   []byte // gathers a vector, so that a prefix takes no record of its own
	records []byte
	sent    int  // of records
	holding bool // the session may have data that no poll would show
}

// encryptedAtOnce bounds the plain text that is encrypted ahead of the socket, and so the two buffers.
const encryptedAtOnce = 64 << 10

func (c *cipher) unsent() bool { return c != nil && c.sent < len(c.records) }

func (c *cipher) flush() error {
	if !c.unsent() {
		return nil
	}
	n, err := c.conn.syscall(true, []unix.Iovec{iovec(c.records[c.sent:])})
	c.sent += n
	if c.sent == len(c.records) {
		c.records, c.sent = c.records[:0], 0
	}
	return err
}

// write encrypts and sends what it can of parts, and returns how many of their bytes it took.
func (c *cipher) write(parts []unix.Iovec) (n int, err error) {
	skip := 0 // bytes taken of parts[0]
	for {
		if err = c.flush(); err != nil || c.unsent() || len(parts) == 0 {
			return n, err
		}
		c.plain = c.plain[:0]
		for len(parts) > 0 && len(c.plain) < encryptedAtOnce {
			rest := unsafe.Slice(parts[0].Base, parts[0].Len)[skip:]
			taken := min(len(rest), encryptedAtOnce-len(c.plain))
			c.plain = append(c.plain, rest[:taken]...)
			skip += taken
			if taken == len(rest) {
				parts, skip = parts[1:], 0
			}
		}
		if _, err = c.session.Write(c.plain); err != nil {
			return n, err
		}
		n += len(c.plain)
	}
}

// read decrypts what has come into parts. An error that follows some data is left for the next call, in which it comes again.
func (c *cipher) read(parts []unix.Iovec) (n int, err error) {
	for _, part := range parts {
		for room := unsafe.Slice(part.Base, part.Len); len(room) > 0 && err == nil; {
			var got int
			got, err = c.session.Read(room)
			room = room[got:]
			n += got
		}
	}
	empty := errors.Is(err, os.ErrDeadlineExceeded)
	c.holding = !empty
	switch {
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
	n, err := c.conn.syscall(false, []unix.Iovec{iovec(room)})
	if n == 0 && err == nil {
		err = os.ErrDeadlineExceeded
	}
	return n, err
}
