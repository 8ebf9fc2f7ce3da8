package member

import "time"

// This file is the simulator's model of lifelines, which are TCP connections.

// socket is one end of a lifeline.
type socket struct {
	number uint64
	closed bool // the kernel will send nothing more from this end
	other  *socket
}

// dialLifelines makes those that are missing. The two ends learn of a new one at different times.
func (r *simulated) dialLifelines() {
	for _, n := range r.neighbours {
		peer := r.ranks[n.rank]
		if !r.DialsLifeline(n.rank) || r.lifelines[n.rank] != nil || peer.exited || r.cut(r.Rank, n.rank) || r.cut(n.rank, r.Rank) {
			continue
		}
		r.dialed++
		own := &socket{number: r.dialed}
		own.other = &socket{number: r.dialed, other: own}
		r.adopt(n.rank, own)
		peer.act(r.upTo(r.delay), func(time.Duration) {
			if held := peer.lifelines[r.Rank]; !own.closed && (held == nil || held.number < own.number) {
				peer.adopt(r.Rank, own.other)
			}
		})
	}
}

func (r *simulated) adopt(rank int, s *socket) {
	r.revoke(rank)
	r.lifelines[rank] = s
	path := s.number
	if r.proxied {
		path = r.random.Uint64()
	}
	r.LifelineOpened(rank, s.number, path)
}

// deliver has the peer read something from a lifeline. The kernel sends it again until it gets through,
// even after the process has ended, unless a firewall answers with a reset.
func (r *simulated) deliver(to int, from *socket, read func(m *Machine, now time.Duration, rank int)) {
	peer := r.ranks[to]
	switch {
	case r.forges(r.Rank, to):
		r.after(healing-r.world.now+interval, func() { r.deliver(to, from, (*Machine).LifelineLost) }) // by a keep-alive probe
	case r.cut(r.Rank, to):
		r.after(interval, func() { r.deliver(to, from, read) })
	default:
		peer.act(r.upTo(r.delay), func(now time.Duration) {
			if peer.lifelines[r.Rank] == from.other {
				peer.revoke(r.Rank)
				read(peer.Machine, now, r.Rank)
			}
		})
	}
}

// revoke lets go of a lifeline, if there is one.
func (r *simulated) revoke(rank int) {
	if s := r.lifelines[rank]; s != nil && !s.closed {
		s.closed = true
		r.deliver(rank, s, (*Machine).LifelineLost)
	}
	delete(r.lifelines, rank)
}

// resetLifeline is a firewall's answer to a keep-alive probe, which is sent only now and then.
// Where there are proxies, it is one that exits, which ends the lifeline in order.
func (r *simulated) resetLifeline(rank int) {
	s := r.lifelines[rank]
	if s == nil || s.closed || !r.chance(0.05) {
		return
	}
	s.closed = true
	r.deliver(rank, s, (*Machine).LifelineLost)
	r.act(0, func(now time.Duration) {
		if r.lifelines[rank] == s {
			r.revoke(rank)
			if r.proxied {
				r.LifelineEnded(now, rank)
			} else {
				r.LifelineLost(now, rank)
			}
		}
	})
}

// exit ends the process, and so has its kernel end its lifelines.
func (r *simulated) exit() {
	r.exited = true
	for _, n := range r.neighbours {
		if s := r.lifelines[n.rank]; s != nil && !s.closed {
			s.closed = true
			r.deliver(n.rank, s, (*Machine).LifelineEnded)
		}
	}
}
