package verbs

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// Memory is a caller's memory, registered with adapters. It implements transport.Registration.
type Memory struct {
	bytes    []byte
	regions  map[*device]uintptr // an ibv_mr for each device
	readOnly bool                // some device cannot write it
}

// Register implements transport.Registrar, for the devices whose ports are active.
func (c Choice) Register(bytes []byte) (transport.Registration, error) {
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
		m.regions[d], err = create("ibv_reg_mr", d.domain, addressOf(&m.bytes[0]), uintptr(len(m.bytes)), access)
		if err == nil {
			return nil
		}
		m.readOnly = true
	}
	return err
}

// mayLockFreely reports whether this process may pin any amount of memory.
func mayLockFreely() bool {
	var limit unix.Rlimit
	var capabilities [2]unix.CapUserData
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return limit.Cur == unix.RLIM_INFINITY || capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// Remote implements transport.Registration.
func (m *Memory) Remote() *transport.RemoteMemory {
	r := &transport.RemoteMemory{Address: uint64(addressOf(&m.bytes[0]))}
	for d, region := range m.regions {
		r.Keys = append(r.Keys, transport.RemoteKey{Device: d.name, Value: uint64(at[cRegion](region).rkey)})
	}
	return r
}

// Close implements transport.Registration.
func (m *Memory) Close() {
	for _, region := range m.regions {
		destroy("ibv_dereg_mr", region)
	}
	m.regions = nil
}

// ReadRemote implements transport.RemoteReader, on the rail that has the fewest reads in flight.
func (s *Stream) ReadRemote(
	registration transport.Registration, from *transport.RemoteMemory, pieces []memory.Piece,
) (transport.PendingRead, error) {
	into, ours := registration.(*Memory)
	if !ours {
		return nil, transport.ErrNoRail
	}
	s.reap()
	var best *rail
	var key uint64
	for _, r := range s.rails {
		i := slices.IndexFunc(from.Keys, func(k transport.RemoteKey) bool { return strings.HasPrefix(r.theirs.Name, k.Device+":") })
		if i >= 0 && into.regions[r.device] != 0 && (best == nil || r.readBacklog() < best.readBacklog()) {
			best, key = r, from.Keys[i].Value
		}
	}
	switch {
	case s.err != nil:
		return nil, s.err
	case best == nil || into.readOnly:
		return nil, transport.ErrNoRail
	case best.posted-best.completed+uint64(len(pieces)) > sendDepth-batch: // the rest is for the stream's own writes
		return nil, nil
	}
	local := at[cRegion](into.regions[best.device]).lkey
	for _, p := range pieces {
		read := cSend{opcode: rdmaRead, remote: from.Address + uint64(p.Src), rkey: uint32(key)}
		best.add(read, into.bytes[p.Dst:][:p.Size], local)
	}
	s.note(best.flush(true))
	best.lastRead = best.posted
	return &pendingRead{s, best, best.posted}, s.err
}

// readBacklog returns the number of requests in flight, or 0 if no read is among them.
// Writes alone do not count, since most of them have ended without asking for a completion.
func (r *rail) readBacklog() uint64 {
	if r.completed >= r.lastRead {
		return 0
	}
	return r.posted - r.completed
}

// pendingRead is done once its rail has completed that many send requests.
type pendingRead struct {
	stream *Stream
	rail   *rail
	posted uint64
}

// Done implements transport.PendingRead.
func (p *pendingRead) Done() (bool, error) {
	if p.rail.completed < p.posted {
		p.stream.reap()
	}
	if p.rail.completed >= p.posted {
		return true, nil
	}
	return false, p.stream.err
}
