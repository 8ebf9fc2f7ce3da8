package p2p

import (
	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
)

// A peer in shared memory needs nothing from a rank that makes no calls. A peer behind a socket does: its frames must
// be acknowledged and its pings answered, and both happen only when this rank reads the socket and flushes it.

// HasSockets reports whether any link is a socket.
func (e *Endpoint) HasSockets() bool { return len(e.sockets) > 0 }

// Sockets returns a poll entry for each socket, in the order of e.sockets. The list is valid until the next call.
func (e *Endpoint) Sockets() []unix.PollFd {
	e.fds = e.fds[:0]
	for _, p := range e.sockets {
		fd, events := p.conn.(transport.Socket).Interest()
		if p.broken != nil || e.halted {
			fd = -1
		}
		e.fds = append(e.fds, unix.PollFd{Fd: int32(fd), Events: events})
	}
	return e.fds
}

// Sweep reads and acknowledges what has come on any socket, whether it is wanted yet or not.
func (e *Endpoint) Sweep() {
	if len(e.sockets) == 0 || e.halted {
		return
	}
	e.config.Poll(e.Sockets())
	for i, p := range e.sockets {
		if e.fds[i].Revents != 0 || p.needsSweep() {
			e.serve(p)
		}
	}
}

// NeedsSweep reports, just after a Sweep, whether another may find work that no socket's readiness would show.
// That includes a link that has no descriptor for the moment, because it is recovering or a fault rule has stalled it.
func (e *Endpoint) NeedsSweep() bool {
	if e.halted {
		return false
	}
	for i, p := range e.sockets {
		if p.broken == nil && (p.needsSweep() || e.fds[i].Fd < 0 && !p.departed) {
			return true
		}
	}
	return false
}

func (p *peer) needsSweep() bool { return p.unread || p.batchedCTS > 0 }

// Serve reads all that has come from one rank, and transmits to it.
func (e *Endpoint) Serve(rank int) { e.serve(e.peer(rank)) }

func (e *Endpoint) serve(p *peer) {
	const maxFrames = 4096 // so that a peer that keeps sending does not hold the progress thread
	// A first miss may only mean that the transport's own buffer is empty.
	for frames, misses := 0, 0; misses < 2 && frames < maxFrames; frames++ {
		if !e.receive(p) {
			misses++
		}
	}
	e.transmit(p)
}

// Drain ends all sending on sockets, and returns a peer that may still lack something that was sent to it.
// With deliveredIsEnough, that leaves out a peer whose host has all the data, as that of a paused process has.
func (e *Endpoint) Drain(deliveredIsEnough bool) (rank int, found bool) {
	for _, p := range e.sockets {
		p.draining = true
		if p.conn.Drain() || p.broken != nil || p.departed || deliveredIsEnough && p.delivered() {
			continue
		}
		rank, found = p.rank, true
	}
	return rank, found
}

func (p *peer) delivered() bool {
	conn, ok := p.conn.(interface{ Delivered() bool })
	return ok && conn.Delivered()
}
