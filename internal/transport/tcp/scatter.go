package tcp

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// SendParts implements transport.Scatterer.
func (c *Conn) SendParts(header *wire.Header, parts [][]byte) bool { return c.queue(header, parts, 0) }

// ReadParts implements transport.Scatterer.
func (c *Conn) ReadParts(parts [][]byte) (int, bool) {
	in := &c.in
	before, skip, lacking := in.got, in.got, 0
	for _, part := range parts {
		part, skip = past(part, skip)
		buffered := copy(part, in.buffer[in.start:in.end])
		if in.start, in.got = in.start+buffered, in.got+buffered; buffered < len(part) {
			c.vector, lacking = append(c.vector, iovec(part[buffered:])), lacking+len(part)-buffered
		}
	}
	if lacking > 0 {
		in.got += c.fill(lacking)
	}
	moved, done := in.got-before, in.got == int(in.current.size)
	if done {
		in.finish()
	}
	return moved, done
}

// ReleaseBuffers implements transport.Scatterer.
func (c *Conn) ReleaseBuffers() {
	for o, i := &c.out, c.out.acked; i < o.queued; i++ {
		if frame := &o.frames[i%maxHeld]; len(frame.borrowed) > 0 && !frame.disowned {
			own := slices.Concat(frame.borrowed...)
			clear(frame.borrowed)
			frame.borrowed, frame.disowned = append(frame.borrowed[:0], own), true
		}
	}
}

// past returns what is left of a part after skipping some bytes, and how many are left to skip.
func past(part []byte, skip int) ([]byte, int) {
	return part[min(skip, len(part)):], max(skip-len(part), 0)
}
