package shm

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// cell begins each frame in a ring, and the payload follows it. The reader
// polls the mark itself, so a tiny frame costs one cache line and no counter.
type cell struct {
	mark   atomic.Uint64 // 0, or a mark with the payload's size above it; written last
	header wire.Header
}

const (
	cellSize  = int(unsafe.Sizeof(cell{}))
	cellAlign = 64
	// After a payload of up to this size, the sender asks early for the cache lines of its next frame.
	reserveUpTo = 4 << 10

	markWrap       = 1 // the next frame is at the start of the ring
	markFrame      = 2 // the payload follows
	markDescriptor = 3 // a descriptor follows, which opens a single-copy rendezvous
	markFragment   = 4 // part of the payload of the descriptor before it follows
	markBits       = 3 // that a mark takes, below the size
)

var errCorrupt = errors.New("the peer wrote a frame that does not fit its ring")

// ring is a queue of frames from one rank to another. Its size is a power of two.
type ring struct {
	data     []byte // written by the sender
	receiver *receiverState
	position uint64 // this end's; it only rises
}

// receiverState is written by a ring's receiver.
type receiverState struct {
	consumed atomic.Uint64 // its position
	refused  atomic.Uint64 // its position after the last descriptor whose payload it could not read
}

func ringOver(memory []byte) ring {
	return ring{receiver: (*receiverState)(unsafe.Pointer(&memory[0])), data: memory[line:]}
}

func (r *ring) offset(position uint64) int { return int(position) & (len(r.data) - 1) }

func (r *ring) cell(position uint64) *cell {
	return (*cell)(unsafe.Pointer(&r.data[r.offset(position)]))
}

func (r *ring) payload(position uint64, size int) []byte {
	return r.data[r.offset(position)+lead(size):][:size]
}

// startOf returns the address of a slice, and is safe on an empty one at the end of a ring.
// Pointer arithmetic would point past the ring there, which the garbage collector does not allow.
func startOf(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

// lead returns the bytes between the start of a frame and its payload. A large payload starts on a cache line.
func lead(size int) int {
	if size >= 2048 {
		return cellAlign
	}
	return cellSize
}

// footprint returns the bytes that a frame with a payload of that size takes in a ring.
func footprint(size int) int { return (lead(size) + size + cellAlign - 1) &^ (cellAlign - 1) }

// Conn implements transport.Vectored and transport.SingleCopier over a pair of rings.
type Conn struct {
	out, in  ring
	limit    uint64 // out is known to be free up to here
	sent     uint64 // frames
	peeked   wire.Header
	size     int       // of its payload
	doorbell *Doorbell // the peer's
	self     int
	err      error
	stores   reduce.StorePolicy // chooses between ordinary and non-temporal stores
	singleCopySender
	singleCopyReceiver
}

// Conn returns the connection to another rank. There must be only one for each.
func (s *Segment) Conn(peer int) *Conn {
	ranks := len(s.regions)
	regionSize := len(s.memory) / ranks
	between := func(from, to int) ring {
		size := (regionSize - regionHead) / ranks
		return ringOver(s.memory[from*regionSize+regionHead+to*size:][:size])
	}
	return &Conn{out: between(s.self, peer), in: between(peer, s.self), doorbell: &s.doorbells[peer], self: s.self}
}

// Loopback returns a connection that receives what it sends.
func Loopback() *Conn {
	r := ringOver(make([]byte, line+maxRing))
	return &Conn{out: r, in: r, doorbell: &Doorbell{word: new(atomic.Uint32)}}
}

// MaxPayload implements transport.Conn.
func (c *Conn) MaxPayload() int {
	if c.singleCopy {
		return maxSingleCopy
	}
	return c.ringPayload()
}

func (c *Conn) ringPayload() int { return payloadIn(len(c.out.data)) }

// payloadIn lets four frames into a ring, so that both ends can copy at once.
func payloadIn(ring int) int { return ring/4 - 2*cellAlign }

// MaxCopied returns the size up to which every payload between that many ranks is copied through the ring in one frame.
func MaxCopied(ranks int) int { return min(payloadIn(ringSize(ranks)), minSingleCopy-1) }

// Send implements transport.Conn.
func (c *Conn) Send(header *wire.Header, payload []byte) bool {
	if c.exposed != nil {
		return false
	}
	if c.singleCopy && (len(payload) >= minSingleCopy && c.cookie.Load() != 0 || len(payload) > c.ringPayload()) {
		return c.count(c.sendDescriptor(header, payload))
	}
	return c.count(c.write(markFrame, header, [][]byte{payload}, false))
}

// SendParts implements transport.Vectored, for a connection without single copy.
func (c *Conn) SendParts(header *wire.Header, parts [][]byte) bool {
	return c.count(c.write(markFrame, header, parts, true))
}

func (c *Conn) count(sent bool) bool {
	if sent {
		c.sent++
	}
	return sent
}

// bulky reports whether a frame in parts is likely to be one of many, which are best copied with non-temporal stores.
// Between cores that share no cache, that is four times as fast, since no line has to be taken from the other.
func (c *Conn) bulky(payload int) bool { return payload > c.ringPayload()/2 }

// write puts a frame in the ring, or reports false if there is no room. Only with mayStream does it choose
// non-temporal stores by size. Otherwise it chooses by trial, since either kind can be twice as fast as the other.
func (c *Conn) write(mark uint64, header *wire.Header, parts [][]byte, mayStream bool) bool {
	r := &c.out
	payload := 0
	for _, part := range parts {
		payload += len(part)
	}
	start := r.position
	size := footprint(payload)
	if left := len(r.data) - r.offset(start); size > left {
		start += uint64(left)
	}
	end := start + uint64(size)
	if end+cellAlign > c.limit {
		c.limit = r.receiver.consumed.Load() + uint64(len(r.data))
		if end+cellAlign > c.limit {
			return false
		}
	}
	// Clear the place of the next mark, so that old payload there cannot pass for one.
	*(*uint64)(unsafe.Pointer(r.cell(end))) = 0
	if room := r.payload(start, payload); payload < reduce.MinPortion || mayStream {
		gather(room, parts, mayStream && c.bulky(payload))
	} else {
		c.store(room, parts)
	}
	r.cell(start).header = *header
	r.cell(start).mark.Store(mark | uint64(payload)<<markBits)
	if start != r.position {
		r.cell(r.position).mark.Store(markWrap)
	}
	r.position = end
	if next := r.offset(end) + cellAlign; payload <= reserveUpTo && next+size <= len(r.data) {
		sys.PrefetchForWrite(unsafe.Pointer(&r.data[next]), size) // the next frame is likely the same size
	}
	c.doorbell.ringFrom(c.self)
	return true
}

func gather(room []byte, parts [][]byte, stream bool) {
	for _, part := range parts {
		reduce.Copy(startOf(room), startOf(part), len(part), stream)
		room = room[len(part):]
	}
}

// store gathers parts with whichever kind of stores has proved faster.
func (c *Conn) store(room []byte, parts [][]byte) {
	defer c.stores.Next()
	stream, timed := c.stores.Choose()
	if !timed {
		gather(room, parts, stream)
		return
	}
	began := time.Now()
	gather(room, parts, stream)
	c.stores.Spent(time.Since(began), uint64(len(room)))
}

// Flush implements transport.Conn.
func (c *Conn) Flush() uint64 {
	if !c.finishRendezvous() {
		return c.sent - 1
	}
	return c.sent
}

// Peek implements transport.Conn.
func (c *Conn) Peek() (*wire.Header, int) {
	if c.incoming.size > 0 {
		return &c.peeked, c.size
	}
	mark, size := c.next()
	for ; mark == markFragment; mark, size = c.next() {
		c.consume(size) // the payload was read from the sender's memory after all
	}
	if mark == 0 {
		return nil, 0
	}
	if mark == markDescriptor {
		d := *(*descriptor)(startOf(c.in.payload(c.in.position, descriptorSize)))
		if d.size == 0 || d.size > maxSingleCopy {
			c.err = errCorrupt
			return nil, 0
		}
		c.incoming = d
		size = int(d.size)
	}
	c.peeked, c.size = c.in.cell(c.in.position).header, size
	return &c.peeked, size
}

// next returns the mark of the next frame in the ring and the size of what it holds, or 0 if there is none.
func (c *Conn) next() (mark uint64, size int) {
	r := &c.in
	mark = r.cell(r.position).mark.Load()
	if mark == markWrap {
		r.position += uint64(len(r.data) - r.offset(r.position))
		mark = r.cell(r.position).mark.Load()
	}
	if mark == 0 {
		return 0, 0
	}
	mark, size = mark&(1<<markBits-1), int(mark>>markBits)
	if mark < markFrame || mark > markFragment || mark == markDescriptor && size != descriptorSize ||
		size > c.ringPayload() || r.offset(r.position)+footprint(size) > len(r.data) {
		c.err = errCorrupt
		return 0, 0
	}
	return mark, size
}

// Read implements transport.Conn.
func (c *Conn) Read(dst []byte) (int, bool) { return c.read([][]byte{dst}, false) }

// ReadParts implements transport.Vectored.
func (c *Conn) ReadParts(parts [][]byte) (int, bool) { return c.read(parts, c.bulky(c.size)) }

func (c *Conn) read(parts [][]byte, stream bool) (int, bool) {
	if c.incoming.size > 0 {
		return c.readRendezvous(parts)
	}
	r := &c.in
	moved := 0
	for _, part := range parts {
		reduce.Copy(startOf(part), startOf(r.payload(r.position, c.size)[moved:]), len(part), stream)
		moved += len(part)
	}
	c.consume(moved)
	return moved, true
}

// consume gives the room of the next frame back to the sender.
func (c *Conn) consume(size int) {
	c.in.position += uint64(footprint(size))
	c.in.receiver.consumed.Store(c.in.position)
	c.doorbell.ringFrom(c.self)
}

// ReleaseBuffers implements transport.Vectored. SendParts copies its payload at once.
func (c *Conn) ReleaseBuffers() {}

// Drain implements transport.Conn. The peer's own mapping keeps the ring alive.
func (c *Conn) Drain() bool { return c.finishRendezvous() }

// Err implements transport.Conn.
func (c *Conn) Err() error { return c.err }

// Close implements transport.Conn. The rings go with their segment.
func (c *Conn) Close() {}
