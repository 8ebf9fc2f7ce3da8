package verbs

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Beside its bytes, a stream can fetch by RDMA read, from the peer's registered
// memory straight to this end's. Nothing but a ring is ever open to a peer's writes.
// So whatever writes registered memory is this end's own to wait for, or to destroy.

// MaxFetched is the most pieces that one Fetch takes.
const MaxFetched = batch

// Memory is a caller's memory, registered with adapters.
type Memory struct {
	bytes    []byte
	regions  map[*device]uintptr
	readOnly bool
}

// Remote is what a peer needs to read a Memory.
type Remote struct {
	Address uint64
	Keys    []Key
}

// Key opens a Memory on one device.
type Key struct {
	Device string
	Value  uint64
}

// Fields implements wire.Message.
func (r *Remote) Fields(c *wire.Codec) {
	wire.Number(c, &r.Address)
	wire.List(c, &r.Keys, func(c *wire.Codec, k *Key) {
		c.String(&k.Device)
		wire.Number(c, &k.Value)
	})
}

// Register pins memory, which must not be empty, for the devices whose ports are active.
func (c Choice) Register(bytes []byte) (*Memory, error) {
	ports, err := c.Ports()
	if err != nil {
		return nil, err
	}
	if !mayLockFreely() {
		return nil, errors.New("memlock is limited (ulimit -l), and what it allows is kept for links")
	}
	m := &Memory{bytes: bytes, regions: make(map[*device]uintptr)}
	for _, p := range ports {
		if m.regions[p.device] == 0 && err == nil {
			err = m.registerWith(p.device)
		}
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func (m *Memory) registerWith(d *device) (err error) {
	if err := d.open(); err != nil {
		return err
	}
	for _, access := range []uintptr{accessRemoteRead | accessLocalWrite, accessRemoteRead} { // a file may be mapped read-only
		if m.regions[d], err = create("ibv_reg_mr", d.domain, addressOf(&m.bytes[0]), uintptr(len(m.bytes)), access); err == nil {
			return nil
		}
		m.readOnly = true
	}
	return err
}

func mayLockFreely() bool {
	var limit unix.Rlimit
	var capabilities [2]unix.CapUserData
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return limit.Cur == unix.RLIM_INFINITY || capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// Remote returns what lets a peer read the memory.
func (m *Memory) Remote() *Remote {
	r := &Remote{Address: uint64(addressOf(&m.bytes[0]))}
	for d, region := range m.regions {
		r.Keys = append(r.Keys, Key{d.name, uint64(at[cRegion](region).rkey)})
	}
	return r
}

// Close unpins the memory. A peer's read of it then fails that peer's stream.
func (m *Memory) Close() {
	for _, region := range m.regions {
		destroy("ibv_dereg_mr", region)
	}
	m.regions = nil
}

// Ticket stands for the reads of one Fetch. The zero Ticket is none.
type Ticket struct {
	Stream *Stream
	rail   *rail
	posted uint64
}

// ErrNoRail says that no rail of a stream joins two memories.
var ErrNoRail = errors.New("no rail has both memories registered")

// Fetch starts to read up to MaxFetched pieces, on the rail that has least to do. It returns no ticket if none has room.
func (s *Stream) Fetch(into *Memory, from *Remote, pieces []memory.Piece) (Ticket, error) {
	s.reap()
	var best *rail
	var key uint64
	for _, r := range s.rails {
		i := slices.IndexFunc(from.Keys, func(k Key) bool { return strings.HasPrefix(r.theirs.Name, k.Device+":") })
		if i >= 0 && into.regions[r.device] != 0 && (best == nil || r.posted-r.fetchedBefore() < best.posted-best.fetchedBefore()) {
			best, key = r, from.Keys[i].Value
		}
	}
	switch {
	case s.err != nil:
		return Ticket{}, s.err
	case best == nil || into.readOnly:
		return Ticket{}, ErrNoRail
	case best.posted-best.completed+uint64(len(pieces)) > sendDepth-batch: // the rest is for the stream's own writes
		return Ticket{}, nil
	}
	local := at[cRegion](into.regions[best.device]).lkey
	for _, p := range pieces {
		best.add(cSend{opcode: rdmaRead, remote: from.Address + uint64(p.Src), rkey: uint32(key)}, into.bytes[p.Dst:][:p.Size], local)
	}
	s.note(best.flush(true))
	best.lastFetch = best.posted
	return Ticket{s, best, best.posted}, s.err
}

// fetchedBefore leaves out writes that wait for no more than a completion to be asked for.
func (r *rail) fetchedBefore() uint64 {
	if r.completed >= r.lastFetch {
		return r.posted
	}
	return r.completed
}

// Done reports whether the reads have landed. After an error they may still, until the stream is closed.
func (t Ticket) Done() (bool, error) {
	if t.rail.completed < t.posted {
		t.Stream.reap()
	}
	if t.rail.completed >= t.posted {
		return true, nil
	}
	return false, t.Stream.err
}
