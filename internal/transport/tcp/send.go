package tcp

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const (
	// maxCopied is the largest payload that goes through the replay ring.
	// Above it, waiting for the acknowledgement costs less than the copy.
	maxCopied = 64 << 10
	minReplay = 4 << 10 // bytes in the smallest replay ring
	maxHeld   = 128     // frames that await acknowledgement
	fullCall  = 256     // a system call with this many parts takes no further frame
)

// held is a frame that the peer has not acknowledged.
type held struct {
	copied   []byte    // in the replay ring: the prefix, and a small payload
	borrowed [][]byte  // the caller's large payload
	onePart  [1][]byte // backs borrowed in the usual case, to spare an allocation
	cloned   bool      // ReleaseBuffers has put a copy in its place
	size     int       // of prefix and payload
	end      uint64    // position in the replay ring after this frame
	mirrored           // zero unless the payload is device memory
}

// outbound is the sending half. Its counts of frames keep
// acked ≤ released ≤ written ≤ queued.
type outbound struct {
	frames                           [maxHeld]held
	acked, released, written, queued uint64
	partial                          int // bytes written of the next frame

	replay     []byte
	head, tail uint64 // positions in replay, which only rise

	asked     uint64 // the last frame that carried ackNow
	askedHead uint64 // head after that frame
	fenced    bool   // Drain has queued the fence
	delivered uint64 // frames that the peer's kernel had taken when the last connection was dropped

	ackSent uint64 // the highest acknowledgement that has been written
	pingDue bool   // the next Flush asks for an acknowledgement
	bareAck prefix
	unacked []byte // what is left to write of bareAck
	broken  bool   // a write failed; reading will find out why

	awaitsGPU bool // the next bytes to write are being copied to the host
}

func (o *outbound) unwritten() bool {
	return !o.broken && (o.written < o.queued || len(o.unacked) > 0)
}

// needsRoom reports whether room on the connection would let more be written. Whoever awaits a GPU polls for it.
func (o *outbound) needsRoom() bool { return o.unwritten() && !o.awaitsGPU }

// Send implements transport.Conn.
func (c *Conn) Send(header *wire.Header, payload []byte) bool {
	return c.queue(header, [][]byte{payload}, 0, nil)
}

// SendParts implements transport.Vectored.
func (c *Conn) SendParts(header *wire.Header, parts [][]byte) bool {
	return c.queue(header, parts, 0, nil)
}

// queue numbers a frame and holds it for Flush. It reports false if there is no room, or no connection.
func (c *Conn) queue(header *wire.Header, parts [][]byte, flags uint32, mirror transport.Mirror) bool {
	o := &c.out
	if c.err != nil || o.queued-o.acked == maxHeld {
		return false
	}
	payload := 0
	for _, part := range parts {
		payload += len(part)
	}
	size := uint64(prefixSize)
	ring := uint64(len(o.replay))
	small := payload <= min(maxCopied, len(o.replay)/4) && mirror == nil
	if small && header.Frame == wire.Data && c.stream != nil && len(parts) == 1 {
		small = !c.stream.SendsInPlace(parts[0]) // its receive is posted, so the acknowledgement will not be long
	}
	if small {
		size += uint64(payload)
	} else {
		flags |= ackNow
	}
	start := o.head
	padded := (size + 7) &^ 7
	if start%ring+padded > ring {
		start += ring - start%ring
	}
	if start+padded-o.tail > ring {
		return false
	}
	o.head = start + padded
	o.queued++
	// Ask in good time, so that an answer is always on its way when room runs out.
	if o.queued-max(o.acked, o.asked) >= maxHeld/2 || o.head-max(o.tail, o.askedHead) >= ring*3/8 {
		flags |= ackNow
	}
	if flags&ackNow != 0 {
		o.asked, o.askedHead = o.queued, o.head
	}
	frame := &o.frames[(o.queued-1)%maxHeld]
	frame.copied = o.replay[start%ring:][:size]
	frame.size = prefixSize + payload
	frame.end = o.head
	*frame.prefix() = prefix{number: o.queued, size: uint32(payload), flags: flags, header: *header}
	if !small {
		frame.borrowed = append(frame.onePart[:0], parts...)
		frame.mirror = mirror
		return true
	}
	for room := frame.copied[prefixSize:]; len(room) > 0; parts = parts[1:] {
		room = room[copy(room, parts[0]):]
	}
	return true
}

func (f *held) prefix() *prefix { return (*prefix)(unsafe.Pointer(&f.copied[0])) }

// ReleaseBuffers implements transport.Vectored.
func (c *Conn) ReleaseBuffers() {
	o := &c.out
	for i := o.acked; i < o.queued; i++ {
		if frame := &o.frames[i%maxHeld]; len(frame.borrowed) > 0 && !frame.cloned {
			own := slices.Concat(frame.borrowed...)
			clear(frame.borrowed)
			frame.borrowed = append(frame.borrowed[:0], own)
			frame.cloned = true
		}
	}
}

// Flush implements transport.Conn.
func (c *Conn) Flush() uint64 {
	o := &c.out
	if c.cipher.unsent() && !o.broken {
		o.broken = c.cipher.flush() != nil
	}
	for c.err == nil {
		if !o.unwritten() {
			if o.broken || c.in.ackDue <= o.ackSent && !c.in.pinged && !o.pingDue {
				break
			}
			o.bareAck = prefix{ack: c.in.read}
			o.ackSent = c.in.read
			if o.pingDue {
				o.bareAck.flags = ackNow
			}
			c.in.pinged, o.pingDue = false, false
			o.unacked = unsafe.Slice((*byte)(unsafe.Pointer(&o.bareAck)), prefixSize)
		}
		if !c.write() {
			break
		}
	}
	for o.released < o.written && o.frames[o.released%maxHeld].borrowed == nil && !c.cipher.unsent() {
		o.released++
	}
	return o.released
}

// write makes one system call, and reports whether the socket took all of it.
func (c *Conn) write() bool {
	o := &c.out
	total, skip := 0, 0
	add := func(part []byte) {
		part, skip = skipBytes(part, skip)
		if len(part) > 0 {
			c.vector = append(c.vector, iovec(part))
			total += len(part)
		}
	}
	add(o.unacked)
	skip = o.partial
	var onDevice []byte // what follows the vector
	o.awaitsGPU = false
	for i := o.written; i < o.queued && len(c.vector) < fullCall; i++ {
		frame := &o.frames[i%maxHeld]
		if skip == 0 {
			frame.prefix().ack = c.in.read
		}
		add(frame.copied)
		if frame.mirror != nil {
			onDevice, o.awaitsGPU = c.locate(frame, skip)
			if onDevice != nil || o.awaitsGPU {
				break
			}
		}
		for _, part := range frame.borrowed {
			add(part)
		}
	}
	var n int
	if total > 0 {
		var err error
		n, err = c.transfer(true)
		o.broken = err != nil
	}
	if n == total && onDevice != nil {
		n += c.stream.WriteDevice(onDevice)
		total += len(onDevice)
	}
	if n == 0 {
		return false
	}
	c.sent += uint64(n)
	ofAck := min(n, len(o.unacked))
	o.unacked = o.unacked[ofAck:]
	o.partial += n - ofAck
	for ; o.written < o.queued; o.written++ {
		frame := &o.frames[o.written%maxHeld]
		if o.partial < frame.size {
			break
		}
		o.partial -= frame.size
		o.ackSent = max(o.ackSent, frame.prefix().ack)
	}
	return n == total && !o.awaitsGPU
}

// acknowledge lets go of the first count frames.
func (o *outbound) acknowledge(count uint64) {
	for ; o.acked < count; o.acked++ {
		frame := &o.frames[o.acked%maxHeld]
		o.tail = frame.end
		*frame = held{}
	}
	o.released = max(o.released, o.acked)
	if o.acked == o.queued {
		o.head, o.tail, o.askedHead = 0, 0, 0 // the start of the ring is still in cache
	}
}

// Drain implements transport.Conn. Closing a socket that has unread data discards
// its unsent tail, so Drain waits for the peer's acknowledgement and not just for the kernel.
func (c *Conn) Drain() bool {
	if !c.out.fenced {
		c.out.fenced = c.queue(new(wire.Header), nil, fence|ackNow, nil)
	}
	c.Flush()
	return c.Drained()
}

// Drained returns what Drain would, and sends nothing.
func (c *Conn) Drained() bool { return c.out.fenced && c.out.acked == c.out.queued }

// Delivered reports whether the peer, or at least its kernel, has every frame but the fence.
// A peer that is paused can then still read them after this end has gone.
func (c *Conn) Delivered() bool {
	c.noteDelivery()
	o := &c.out
	frames := o.queued
	if o.fenced {
		frames--
	}
	return max(o.acked, o.delivered) >= frames
}

// noteDelivery asks the kernel whether the peer's has taken all that was written.
func (c *Conn) noteDelivery() {
	if c.fd < 0 || c.stream != nil || c.cipher.unsent() {
		return
	}
	info, err := unix.GetsockoptTCPInfo(c.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && info.State == unix.BPF_TCP_ESTABLISHED && info.Unacked == 0 && info.Notsent_bytes == 0 {
		c.out.delivered = c.out.written
	}
}
