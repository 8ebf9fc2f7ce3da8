package tcp

import (
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// mirrored is the state of a held frame whose payload is device memory. The frame has borrowed its place in the mirror.
type mirrored struct {
	mirror transport.Mirror // nil once the payload is in host memory
	onHost func() bool      // nil until the copy to the host has begun
}

// SendMirrored implements transport.ZeroCopier. The payload must not be empty.
func (c *Conn) SendMirrored(header *wire.Header, payload []byte, mirror transport.Mirror) bool {
	return c.queue(header, [][]byte{payload}, 0, mirror)
}

// locate returns what is left of a mirrored payload after some bytes, if the connection can write that from the GPU.
// Otherwise it has the payload copied to the host, and reports whether that is still under way.
func (c *Conn) locate(frame *held, skip int) (onDevice []byte, copying bool) {
	payload := frame.borrowed[0]
	if frame.onHost == nil {
		if onDevice = frame.mirror.OnDevice(payload[skip:]); c.reachesDevice(onDevice) {
			return onDevice, false
		}
		frame.onHost = frame.mirror.CopyToHost(payload)
	}
	if !frame.onHost() {
		return nil, true
	}
	frame.mirrored = mirrored{}
	return nil, false
}

func (c *Conn) reachesDevice(part []byte) bool {
	return c.stream != nil && c.stream.ReachesDevice(part)
}

// ReadMirrored implements transport.ZeroCopier.
func (c *Conn) ReadMirrored(dst []byte, mirror transport.Mirror) (moved int, done bool) {
	in := &c.in
	rest := dst[in.got:]
	onDevice := false
	switch device := mirror.OnDevice(rest); {
	case c.err != nil || !c.reachesDevice(device):
		moved, done = c.Read(dst)
	case in.start < in.end: // a Read would go on to the stream, and might have it fetch into the mirror
		moved = copy(rest, in.buffer[in.start:in.end])
		in.start += moved
		in.got += moved
		done = in.finishIfWhole()
	default:
		moved, onDevice = c.stream.ReadMirrored(rest, device)
		c.err = c.streamError(moved)
		c.received += uint64(moved)
		in.got += moved
		done = in.finishIfWhole()
	}
	if moved > 0 && !onDevice {
		mirror.CopyToDevice(rest[:moved])
	}
	return moved, done
}
