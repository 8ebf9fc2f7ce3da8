package bootstrap

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The ranks of a child meet in a tree, so that none has to hear from all. A hub
// is a rank whose number ends in zeros, in base fanIn, and serves those that differ from
// it only there. It relays their registrations to the hub above, and the answer back.

const fanIn = 16

// relayDelay is how long a hub waits for more registrations. Those that it holds count as absent if a rank gives up.
const relayDelay = 50 * time.Millisecond

// span returns how many ranks, from a rank on, register through it.
func span(rank, size int) int {
	ranks := 1
	for rank%(ranks*fanIn) == 0 && rank+ranks < size {
		ranks *= fanIn
	}
	return min(ranks, size-rank)
}

func hubAbove(rank int) int {
	unit := fanIn
	for rank%unit == 0 {
		unit *= fanIn
	}
	return rank - rank%unit
}

// comers returns how many ranks and relays register at a hub, itself included.
func comers(hub, size int) (count int) {
	for rank := hub + 1; rank < hub+span(hub, size); rank += span(rank, size) {
		count++
	}
	return count + 1
}

// SlotAmong returns the seat of one of some ranks, which are to make a child in that order.
func SlotAmong(members []int, self int) Slot {
	s := Slot{Rank: slices.Index(members, self), Size: len(members), InTree: true}
	if s.Hub = s.Rank; s.Rank > 0 && span(s.Rank, s.Size) == 1 {
		s.Hub = hubAbove(s.Rank)
	}
	for hub := s.Hub; hub > 0; {
		hub = hubAbove(hub)
		s.Above = append(s.Above, members[hub])
	}
	return s
}

// relay is what a hub has yet to pass up. Its Server's lock guards it.
type relay struct {
	pending      update
	filled, ripe chan struct{}
}

// pass queues an update. Last says that there is nothing to wait for.
func (r *relay) pass(u update, last bool) {
	if r.pending.Entries = append(r.pending.Entries, u.Entries...); r.pending.Withdrawal == nil {
		r.pending.Withdrawal = u.Withdrawal
	}
	if signal(r.filled); last {
		signal(r.ripe)
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// startRelay makes a new server a hub below another, which dial reaches.
func (s *Server) startRelay(first *registration, dial func(context.Context) (net.Conn, error)) {
	s.relay = &relay{filled: make(chan struct{}, 1), ripe: make(chan struct{}, 1)}
	ctx, cancel := context.WithCancel(context.Background())
	s.serving.Go(func() {
		<-s.decided
		cancel()
	})
	s.serving.Go(func() {
		var roster topo.PeerTable
		conn, err := dial(ctx)
		if err == nil {
			up := registration{Slot: first.Slot, Silence: first.Silence}
			up.Rank, up.Hub, up.Above = first.Hub, hubAbove(first.Hub), first.Above[1:]
			s.serving.Go(func() { s.passUp(conn, &up) })
			wait := waitFor(first.Silence)
			wait.Dial = dial
			err = socket.WithContext(ctx, conn, func() (err error) {
				roster, err = awaitRoster(conn, up.Slot, wait)
				return err
			})
			_ = conn.Close()
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		verdict := answer{Roster: roster} // with neither that nor a refusal, the ranks find the rendezvous gone
		if refusal, ok := errors.AsType[*AbortError](err); ok {
			verdict.AbortError = *refusal
		}
		s.decide(&verdict)
		s.closeIfAllTold()
	})
}

// giveUpRelay answers for a hub above that has not answered a withdrawal.
func (s *Server) giveUpRelay(w *withdrawal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	refusal := AbortError{Notice: w.Parent, OfParent: true}
	if w.Parent == nil {
		refusal = AbortError{Notice: &failure.Notice{Cause: w.Cause, Rank: w.Rank, Detail: w.Detail, Absent: []int{hubAbove(s.first.Hub)}}}
	}
	s.decide(&answer{AbortError: refusal})
	s.closeIfAllTold()
}

func (s *Server) passUp(conn net.Conn, up *registration) {
	for {
		select {
		case <-s.relay.filled:
		case <-s.decided:
			return
		}
		select {
		case <-s.relay.ripe:
		case <-time.After(relayDelay):
		}
		s.mu.Lock()
		u := s.relay.pending
		s.relay.pending = update{}
		s.mu.Unlock()
		if up != nil {
			up.Entries, u.Entries = u.Entries, nil
			_ = wire.Write(conn, up) // the reader will find it broken too
		}
		if up = nil; u.Entries != nil || u.Withdrawal != nil {
			_ = wire.Write(conn, &u)
		}
	}
}
