package member

import "time"

// This file is the simulator's model of package liveness: heartbeats, refusals and lifelines. Like that package,
// it tells the Machine of a neighbour only when something has changed, or while the neighbour's heartbeats are late.

// peer is what a simulated rank knows of another one's process.
type peer struct {
	Contact
	own, theirs *socket
	late        bool // the Machine was last told that the heartbeats are late
	watched     bool
	resend      bool // a message was lost, so the next connection begins with the latest one
}

// socket is a lifeline, which is a TCP connection.
type socket struct {
	number uint64
	closed bool // its owner's kernel will send nothing more on it
}

func (r *simulated) peer(rank int) *peer {
	if r.peers[rank] == nil {
		r.peers[rank] = new(peer)
	}
	return r.peers[rank]
}

func (r *simulated) observe(now time.Duration, rank int) {
	p := r.peer(rank)
	p.late = p.Quiet > 2*interval
	r.Observe(now, rank, p.Contact)
}

// heartbeat is one tick of the process. A long gap since the last one was its own pause, and not the others' silence.
func (r *simulated) heartbeat(now time.Duration) {
	elapsed := min(now-r.lastHeartbeat, 2*interval)
	r.lastHeartbeat = now
	for _, n := range r.neighbours {
		p := r.peer(n.rank)
		if n.watched && !p.watched {
			p.watched = true
			p.Quiet = 0
		}
		p.Quiet += elapsed
		if r.dead.Has(n.rank) {
			continue
		}
		r.dialLifeline(now, n.rank)
		if p.resend {
			r.send(now, n.rank)
		} else {
			p.resend = !r.transmit(now, n.rank, func(time.Duration) {})
		}
		if n.watched && p.Quiet > 2*interval {
			r.observe(now, n.rank)
		}
	}
	r.act(interval, r.heartbeat)
}

// transmit sends something over the network, and reports whether it will arrive.
func (r *simulated) transmit(now time.Duration, to int, arrive func(now time.Duration)) bool {
	receiver, delay, loss := r.ranks[to], time.Millisecond, 0.0
	if now < healing {
		delay, loss = r.delay, r.loss
	}
	refuse := func(now time.Duration) {
		r.peer(to).Refused = true
		r.observe(now, to)
	}
	switch {
	case r.forges(r.Rank, to):
		r.act(r.upTo(delay), refuse)
		r.resetLifelines(to)
	case r.cut(r.Rank, to) || r.chance(loss):
	case !receiver.exited:
		receiver.act(r.upTo(delay), func(now time.Duration) {
			p := receiver.peer(r.Rank)
			changed := p.late || p.Refused
			p.Quiet, p.Refused = 0, false
			if changed {
				receiver.observe(now, r.Rank)
			}
			arrive(now)
		})
		return true
	case !r.cut(to, r.Rank):
		r.act(r.upTo(delay), refuse)
	}
	return false
}

// dialLifeline makes this rank's lifeline to another, if it is missing. The two ends learn of it at different times.
func (r *simulated) dialLifeline(now time.Duration, rank int) {
	p, witness := r.peer(rank), r.ranks[rank]
	if p.own != nil || witness.exited || r.cut(r.Rank, rank) || r.cut(rank, r.Rank) {
		return
	}
	r.dialed++
	s := &socket{number: r.dialed}
	p.own, p.Own = s, r.seenHere(s)
	r.observe(now, rank)
	r.send(now, rank)
	witness.act(r.upTo(r.delay), func(now time.Duration) {
		theirs := witness.peer(r.Rank)
		if !s.closed && (theirs.theirs == nil || theirs.theirs.number < s.number) {
			theirs.theirs, theirs.Theirs, theirs.Ended = s, r.seenHere(s), false
			witness.observe(now, r.Rank)
		}
	})
}

// seenHere returns a lifeline as one end sees it. Through a proxy, the two ends see different addresses.
func (w *world) seenHere(s *socket) Lifeline {
	if w.proxied {
		return Lifeline{s.number, w.random.Uint64()}
	}
	return Lifeline{s.number, s.number}
}

// endLifeline has the witness read the end of this rank's lifeline. The kernel sends that again until it gets
// through, even after the process has ended, unless a firewall answers with a reset.
func (r *simulated) endLifeline(to int, s *socket, orderly bool) {
	s.closed = true
	switch {
	case r.forges(r.Rank, to):
		r.after(healing-r.world.now+interval, func() { r.endLifeline(to, s, false) }) // a keep-alive probe finds it
	case r.cut(r.Rank, to):
		r.after(interval, func() { r.endLifeline(to, s, orderly) })
	default:
		r.ranks[to].readEnd(r.upTo(r.delay), r.Rank, s, orderly)
	}
}

// readEnd has this rank read the end of another one's lifeline. Only the first end that it reads counts.
func (r *simulated) readEnd(delay time.Duration, from int, s *socket, orderly bool) {
	r.act(delay, func(now time.Duration) {
		p := r.peer(from)
		if p.theirs != s || p.Ended || p.Theirs.Number == 0 {
			return
		}
		p.Ended = orderly
		if !orderly {
			p.Theirs = Lifeline{}
		}
		r.observe(now, from)
	})
}

// revoke lets go of this rank's lifeline to another.
func (r *simulated) revoke(now time.Duration, rank int) {
	p := r.peer(rank)
	if p.own != nil && !p.own.closed {
		r.endLifeline(rank, p.own, false)
	}
	p.own, p.Own = nil, Lifeline{}
	r.observe(now, rank)
}

// resetLifelines is a firewall's answer to the keep-alive probes on a pair's lifelines, which are sent only now and then.
// Where there are proxies, it is one that exits, which ends the lifelines in order.
func (r *simulated) resetLifelines(rank int) {
	if !r.chance(0.05) {
		return
	}
	p, other := r.peer(rank), r.ranks[rank]
	if s := p.own; s != nil && !s.closed {
		r.endLifeline(rank, s, false)
		r.dropWhenSeen(0, rank, s)
	}
	if s := p.theirs; s != nil {
		r.readEnd(0, rank, s, r.proxied)
		other.dropWhenSeen(max(healing-r.world.now, 0)+interval, r.Rank, s)
	}
}

// dropWhenSeen has this rank find, after a delay, that its lifeline is broken.
func (r *simulated) dropWhenSeen(delay time.Duration, rank int, s *socket) {
	r.act(delay, func(now time.Duration) {
		if r.peer(rank).own == s {
			r.revoke(now, rank)
		}
	})
}

// exit ends the process, and so has its kernel end its lifelines.
func (r *simulated) exit() {
	r.exited = true
	for _, n := range r.neighbours {
		if s := r.peer(n.rank).own; s != nil && !s.closed {
			r.endLifeline(n.rank, s, true)
		}
	}
}
