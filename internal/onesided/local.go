package onesided

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// nearby is the route to an agent on this host. Frames take a pair of rings. A Unix
// socket beside them carries the descriptors of shareable memory, and shows the peer's death.
type nearby struct {
	transport.Vectored
	peer    *peer
	segment *shm.Segment
	socket  int
	err     error

	passed   map[uint64]bool                // this agent's regions that the peer has, by generation
	shared   map[*memory.Shareable]*sharing // the allocations that those lie in
	mapped   map[uint64]*mapping            // the peer's
	onDevice map[uint64]*gpu.Mapping        // the peer's; nil if it cannot be mapped
}

// sharing is an allocation that the peer has mapped. It does so once, however many regions lie in it.
type sharing struct {
	generation uint64 // of the first of those regions, by which the peer knows the allocation
	regions    int
}

type mapping struct{ bytes []byte } // nil once dropped

// joinNearby makes the route. The leader listens, for this once, and makes the rings.
func (m *meeting) joinNearby(ctx context.Context, p *peer) (route, error) {
	local, err := m.pair(ctx, p.number)
	if err != nil {
		return nil, err
	}
	defer local.Close()
	n := &nearby{
		peer: p, passed: make(map[uint64]bool), shared: make(map[*memory.Shareable]*sharing),
		mapped: make(map[uint64]*mapping), onDevice: make(map[uint64]*gpu.Mapping),
	}
	err = socket.WithContext(ctx, local, func() error { return n.attach(local, m.agent.leads(&m.theirs)) })
	if err == nil && new(m.faults()).Refuses(inject.Shm, inject.NoPeer) {
		err = inject.ErrInjected
	}
	if err = m.agree(err); err != nil {
		if n.segment != nil {
			n.Close()
		}
		return nil, err
	}
	gate := &inject.Gate{Site: m.faults(), Wake: p.wake, Break: func() { n.err = inject.ErrInjected }}
	n.Vectored = gate.Conn(n.Vectored.(*shm.Conn), 1-gate.Rank)
	return n, nil
}

func (m *meeting) pair(ctx context.Context, number uint64) (local *net.UnixConn, err error) {
	a := m.agent
	name := fmt.Sprintf("@tutti-agent-%x-%d", min(a.card.Incarnation, m.theirs.Incarnation), number)
	target := socket.Target{Secret: a.secret, Route: wire.Route{Purpose: wire.Segment, Token: number}}
	if !a.leads(&m.theirs) {
		if err = m.agree(nil); err != nil {
			return nil, err
		}
		local, err = socket.DialUnix(ctx, name, target)
		if err = m.agree(err); err != nil && local != nil {
			_ = local.Close()
		}
		return local, err
	}
	came := make(chan net.Conn)
	door, err := socket.OpenAt("unix", name)
	if err == nil {
		defer door.Close()
		door.Handle(target.Route, a.secret, func(conn net.Conn, _ wire.Hello) {
			select {
			case came <- conn:
			case <-ctx.Done():
				_ = conn.Close()
			}
		})
	}
	if err = m.agree(err); err == nil {
		err = m.agree(nil)
	}
	if err != nil {
		return nil, err
	}
	select {
	case conn := <-came:
		return conn.(*net.UnixConn), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (n *nearby) attach(local *net.UnixConn, leads bool) (err error) {
	var descriptors shm.Descriptors
	self := 0
	if !leads {
		self = 1
		descriptors, err = shm.Receive(local, 2, true)
	} else if descriptors, err = shm.CreatePair(); err == nil {
		err = descriptors.Send(local)
	}
	defer descriptors.Close()
	if err != nil {
		return err
	}
	if n.segment, err = descriptors.MapPair(self); err != nil {
		return err
	}
	n.Vectored = n.segment.Conn(1 - self)
	n.socket, err = sys.Detach(local)
	return err
}

func (n *nearby) bell() transport.Doorbell { return n.segment.Doorbell() }
func (n *nearby) Interest() (int, int16)   { return n.socket, unix.POLLIN }
func (n *nearby) describe() link.Info      { return link.Info{State: link.Ready, Transport: "shm"} }
func (n *nearby) tick(bool)                { n.inspect() }
func (n *nearby) Err() error               { return errors.Join(n.Vectored.Err(), n.err) }

func (n *nearby) Close() {
	for generation := range n.mapped {
		n.unmap(generation)
	}
	for generation := range n.onDevice {
		n.unmap(generation)
	}
	n.segment.Close()
	_ = unix.Close(n.socket)
}

// label goes with a descriptor: a region's generation, and the size of the memory that it lies in.
type label [16]byte

func (n *nearby) offer(r *Region, _ int) *offer {
	if r.device != nil {
		return n.offerOnDevice(r)
	}
	if r.shareable == nil {
		return nil
	}
	s := n.shared[r.shareable]
	if s == nil {
		s = &sharing{generation: r.ref.generation}
		var l label
		binary.LittleEndian.PutUint64(l[:], s.generation)
		binary.LittleEndian.PutUint64(l[8:], uint64(len(r.shareable.Bytes)))
		if unix.Sendmsg(n.socket, l[:], unix.UnixRights(r.shareable.FD), nil, unix.MSG_NOSIGNAL) != nil {
			return nil
		}
		n.shared[r.shareable] = s
	}
	if !n.passed[r.ref.generation] {
		n.passed[r.ref.generation] = true
		s.regions++
	}
	return &offer{Generation: s.generation, Offset: r.shareable.Offset(r.view.Data)}
}

// inspect maps the memory that has been passed. What cannot be mapped will be staged.
func (n *nearby) inspect() {
	var l label
	var control [32]byte
	for n.err == nil {
		size, controlSize, _, _, err := unix.Recvmsg(n.socket, l[:], control[:], unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) {
			return
		}
		if size != len(l) {
			n.err = errHungUp
		}
		descriptors := shm.DescriptorsIn(control[:controlSize])
		if generation := binary.LittleEndian.Uint64(l[:]); len(descriptors) == 1 && n.mapped[generation] == nil {
			if bytes, err := sys.ViewMemory(descriptors[0], int(binary.LittleEndian.Uint64(l[8:]))); err == nil {
				n.mapped[generation] = &mapping{bytes}
			}
		}
		descriptors.Close()
	}
}

func (n *nearby) forget(r *Region) {
	if !n.passed[r.ref.generation] {
		return
	}
	delete(n.passed, r.ref.generation)
	s := n.shared[r.shareable]
	if s == nil { // it lies on a device
		n.peer.tell(forgetFrame, r.ref.generation, nil)
		return
	}
	s.regions--
	if s.regions == 0 {
		delete(n.shared, r.shareable)
		n.peer.tell(forgetFrame, s.generation, nil)
	}
}

func (n *nearby) drop(generation uint64) {
	n.inspect() // it may not have been taken yet
	n.unmap(generation)
}

func (n *nearby) unmap(generation uint64) {
	if m := n.onDevice[generation]; m != nil {
		m.Release()
	}
	delete(n.onDevice, generation)
	if m := n.mapped[generation]; m != nil {
		_ = unix.Munmap(m.bytes)
		m.bytes = nil
		delete(n.mapped, generation)
	}
}

func (n *nearby) reader(o *offer, into *Region) reader {
	if len(o.OnDevice) > 0 || into.device != nil {
		return n.readerOnDevice(o, into)
	}
	if n.mapped[o.Generation] == nil {
		n.inspect()
	}
	if m := n.mapped[o.Generation]; m != nil && fits(o.Offset, 0, len(m.bytes)) {
		return &mappedReader{m, o.Offset, into.view.Data}
	}
	return nil
}

// mappedReader copies from a peer's shareable memory.
type mappedReader struct {
	from   *mapping
	offset int
	into   unsafe.Pointer
}

func (*mappedReader) portion() (bytes, pieces int) { return 512 << 10, 1024 }

func (r *mappedReader) read(pieces pieceList) (bool, receipt, error) {
	for _, p := range pieces {
		if !fits(p.Src, p.Size, len(r.from.bytes)-r.offset) {
			return false, nil, ErrOutOfBounds
		}
		reduce.Copy(unsafe.Add(r.into, p.Dst), unsafe.Pointer(&r.from.bytes[r.offset+p.Src]), p.Size, true)
	}
	return true, nil, nil
}
