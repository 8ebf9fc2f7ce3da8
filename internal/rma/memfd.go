package rma

import (
	"encoding/binary"
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

// memfdExport is a shareable allocation that has been sent to the peer.
// The peer maps it once, however many registered memories lie in it.
type memfdExport struct {
	key   uint64 // the id of the first of those memories
	users int    // how many of them are exported
}

// hostMapping is one of the peer's allocations, mapped into this process.
type hostMapping struct {
	bytes []byte // nil once it is unmapped, so that a Reader that outlives it fails
}

// memfdHeader goes with each file descriptor on the socket: the key, and then the allocation's size.
type memfdHeader [16]byte

func (d *Local) exportMemfd(m *Memory) *Descriptor {
	if m.shareable == nil {
		return nil
	}
	export := d.memfds[m.shareable]
	if export == nil {
		export = &memfdExport{key: m.id}
		var header memfdHeader
		binary.LittleEndian.PutUint64(header[:], export.key)
		binary.LittleEndian.PutUint64(header[8:], uint64(len(m.shareable.Bytes)))
		if unix.Sendmsg(d.socket, header[:], unix.UnixRights(m.shareable.FD()), nil, unix.MSG_NOSIGNAL) != nil {
			return nil
		}
		d.memfds[m.shareable] = export
	}
	if !d.exported[m.id] {
		d.exported[m.id] = true
		export.users++
	}
	return &Descriptor{key: export.key, offset: m.shareable.Offset(m.View.Data)}
}

func (d *Local) revokeMemfd(m *Memory) (key uint64, unmap bool) {
	export := d.memfds[m.shareable]
	export.users--
	if export.users > 0 {
		return 0, false
	}
	delete(d.memfds, m.shareable)
	return export.key, true
}

// Poll maps the memfds that the peer has sent, and notices if it has hung up. It does not block.
// A memfd that cannot be mapped is dropped, and Map then declines it.
func (d *Local) Poll() {
	var header memfdHeader
	var control [32]byte
	for !d.hungUp {
		size, controlSize, _, _, err := unix.Recvmsg(d.socket, header[:], control[:], unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			return
		}
		d.hungUp = size != len(header)
		fds := shm.DescriptorsIn(control[:controlSize])
		key := binary.LittleEndian.Uint64(header[:])
		length := int(binary.LittleEndian.Uint64(header[8:]))
		if len(fds) == 1 && d.hostMappings[key] == nil {
			if bytes, err := sys.ViewMemory(fds[0], length); err == nil {
				d.hostMappings[key] = &hostMapping{bytes}
			}
		}
		fds.Close()
	}
}

func (d *Local) mapMemfd(src *Descriptor, dst *Memory) Reader {
	if d.hostMappings[src.key] == nil {
		d.Poll()
	}
	mapping := d.hostMappings[src.key]
	if mapping == nil || !within(src.offset, 0, len(mapping.bytes)) {
		return nil
	}
	return &memfdReader{src: mapping, offset: src.offset, dst: dst.View.Data}
}

func (d *Local) unmapMemfd(key uint64) {
	if mapping := d.hostMappings[key]; mapping != nil {
		_ = unix.Munmap(mapping.bytes)
		mapping.bytes = nil
		delete(d.hostMappings, key)
	}
}

// memfdReader copies from a peer's shareable memory, on the calling goroutine.
type memfdReader struct {
	src    *hostMapping
	offset int // of the exported memory in the mapping
	dst    unsafe.Pointer
}

// Limits keeps each copy short, since the calling goroutine does nothing else meanwhile.
func (*memfdReader) Limits() (bytes, pieces int) { return 512 << 10, 1024 }

func (r *memfdReader) Read(pieces []memory.Piece) (bool, Completion, error) {
	for _, p := range pieces {
		if !within(p.Src, p.Size, len(r.src.bytes)-r.offset) {
			return false, nil, errOutOfBounds
		}
		reduce.Copy(unsafe.Add(r.dst, p.Dst), unsafe.Pointer(&r.src.bytes[r.offset+p.Src]), p.Size, true)
	}
	return true, nil, nil
}
