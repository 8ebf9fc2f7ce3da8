package verbs

import (
	"cmp"
	"slices"
	"strings"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// reads is some RDMA reads on one rail.
type reads struct {
	rail   *rail
	ticket uint64 // they have completed once the rail has completed that many send requests

	// These are set if the reads write device memory that needs a flush.
	flushAt     uint64
	flushKey    uint32
	flushTicket uint64 // on the rail's loopback; 0 until the flush has been posted
}

// hasLanded reports whether the data of some reads can be used. It starts the flush that this may need.
func (s *Stream) hasLanded(r *reads) bool {
	if r.rail.completed < r.ticket {
		return false
	}
	if r.flushAt != 0 && r.flushTicket == 0 && s.err == nil {
		r.flushTicket = s.flushGPU(r.rail, r.flushAt, r.flushKey)
	}
	return r.flushAt == 0 || r.flushTicket > 0 && r.rail.loopback.completed >= r.flushTicket
}

// region is a caller's memory for one-sided reads. It implements transport.Registration.
type region struct {
	system   *System
	memory   *memory.Registered
	adapters []string // those that may use it
}

// Pin implements transport.Registrar. It pins host memory with every adapter that is up, and device memory with those that reach it.
func (c *Config) Pin(m *memory.Registered) (transport.Registration, error) {
	ports, err := c.scan()
	if err != nil {
		return nil, err
	}
	if _, limited := c.System.MemlockLimit(); limited && m.GPU == nil {
		return nil, errMemlock
	}
	g := &region{system: c.System, memory: m}
	var nearestErr error
	nearest := topo.UnknownDistance + 1
	for i, port := range ports {
		if !port.isUp() || slices.Contains(g.adapters, port.adapter) {
			continue
		}
		var distance topo.Distance
		var err error
		if m.GPU != nil {
			distance = c.System.hardware().DistanceOf(claimOf(m.GPU), port.location)
			err = c.reachesGPU(&ports[i], m.GPU)
		}
		if err == nil {
			_, err = g.keysOn(port.adapter)
		}
		if err == nil {
			g.adapters = append(g.adapters, port.adapter)
		} else if distance < nearest {
			nearest, nearestErr = distance, err
		}
	}
	if g.adapters == nil {
		return nil, nearestErr
	}
	return g, nil
}

// keysOn returns the memory's keys on an adapter. After a reset of the adapter, that pins the memory again.
func (g *region) keysOn(adapter string) (keys, error) {
	d, err := g.system.open(adapter)
	if err != nil {
		return keys{}, err
	}
	defer d.release()
	return d.pin(g.memory, g.memory.Bytes, forReads)
}

// Remote implements transport.Registration.
func (g *region) Remote(rails []string) *transport.RemoteMemory {
	r := &transport.RemoteMemory{Address: uint64(addressOf(&g.memory.Bytes[0]))}
	for _, adapter := range g.adapters {
		if !slices.ContainsFunc(rails, func(port string) bool { return isPortOf(adapter, port) }) {
			continue
		}
		if keys, err := g.keysOn(adapter); err == nil {
			r.Keys = append(r.Keys, transport.RemoteKey{Device: adapter, Value: uint64(keys.remote)})
		}
	}
	return r
}

func isPortOf(adapter, port string) bool {
	rest, found := strings.CutPrefix(port, adapter)
	return found && strings.HasPrefix(rest, ":")
}

// ReadRemote implements transport.RemoteReader, on the rail that has the fewest reads in flight.
func (s *Stream) ReadRemote(
	registration transport.Registration, from *transport.RemoteMemory, pieces []memory.Piece,
) (transport.PendingRead, error) {
	into, ours := registration.(*region)
	if !ours {
		return nil, transport.ErrNoRail
	}
	s.reap()
	var best *rail
	var remoteKey uint32
	for _, r := range s.rails {
		i := slices.IndexFunc(from.Keys, func(k transport.RemoteKey) bool { return isPortOf(k.Device, r.theirs.port.Name) })
		if i >= 0 && slices.Contains(into.adapters, r.adapter) && (best == nil || r.readBacklog() < best.readBacklog()) {
			best, remoteKey = r, uint32(from.Keys[i].Value)
		}
	}
	if s.err != nil || best == nil {
		return nil, cmp.Or(s.err, transport.ErrNoRail)
	}
	bytes := into.memory.Bytes
	own, err := best.device.pin(into.memory, bytes, forReads)
	switch {
	case err != nil || own.readOnly:
		return nil, transport.ErrNoRail
	case !best.hasRoomForReads(len(pieces)):
		return nil, nil
	}
	for _, p := range pieces {
		best.stageRead(bytes[p.Dst:][:p.Size], own.local, from.Address+uint64(p.Src), remoteKey)
	}
	s.note(best.flush(true))
	pending := &pendingRead{s, reads{rail: best, ticket: best.posted}}
	if gpu := into.memory.GPU; gpu != nil && gpu.NeedsFlush {
		pending.flushAt, pending.flushKey = uint64(addressOf(&bytes[0])), own.remote
	}
	return pending, s.err
}

// readBacklog returns the number of requests in flight, or 0 if no read is among them.
// Writes alone do not count, since most of them have ended without asking for a completion.
func (r *rail) readBacklog() uint64 {
	if r.completed >= r.lastRead {
		return 0
	}
	return r.posted - r.completed
}

// pendingRead implements transport.PendingRead.
type pendingRead struct {
	stream *Stream
	reads
}

// Done implements transport.PendingRead.
func (p *pendingRead) Done() (bool, error) {
	s := p.stream
	if !s.hasLanded(&p.reads) {
		s.reap()
	}
	if s.hasLanded(&p.reads) {
		return true, nil
	}
	return false, s.err
}
