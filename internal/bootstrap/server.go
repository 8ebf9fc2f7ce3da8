package bootstrap

import (
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// linger is how long a failed rendezvous stays to tell late ranks why.
const linger = time.Second

// Server is a rendezvous. It serves one communicator, and has no part in it afterwards.
type Server struct {
	mu       sync.Mutex
	first    registration
	cards    map[int]topo.PeerInfo
	seated   map[int]bool  // the ranks and relays that have come to a hub, or missed it
	attempt  uint64        // the highest of theirs
	expected int           // connections, by the largest size that anyone gave
	came     int           // connections that registered
	verdict  []byte        // the final answer, encoded
	decided  chan struct{} // closed once there is a verdict
	closing  bool
	isHub    bool   // and so, after a failure, stays until every rank has been told
	relay    *relay // nil unless there is a hub above
	timer    *time.Timer
	serving  sync.WaitGroup
	done     chan struct{}
}

// NewServer returns a rendezvous that ends by itself if no rank comes within
// lifetime. Once it has answered all who came, it calls cleanUp.
func NewServer(lifetime time.Duration, cleanUp func()) *Server {
	s := &Server{cards: make(map[int]topo.PeerInfo), seated: make(map[int]bool), decided: make(chan struct{}), done: make(chan struct{})}
	s.serving.Add(1) // until it closes
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(lifetime, s.Close)
	stopWatching := socket.AfterShortage(s.runOut)
	go func() {
		s.serving.Wait()
		stopWatching()
		cleanUp()
		close(s.done)
	}()
	return s
}

// runOut tells the ranks that have come that this process cannot take the rest. That frees the descriptors
// with which to tell those too. A hub need not, since it is a rank and gives up as one.
func (s *Server) runOut(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isHub || s.came == 0 || s.verdict != nil {
		return
	}
	s.timer.Reset(linger)
	s.decide(&answer{Obstacle: fmt.Sprintf("the process that serves it needs a file descriptor for each of %d ranks: %v", s.expected, cause)})
}

// Done is closed once the rendezvous is over and cleaned up.
func (s *Server) Done() <-chan struct{} { return s.done }

// Decided reports whether the rendezvous has its answer, after which it soon ends by itself.
func (s *Server) Decided() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.verdict != nil
}

// Close ends the rendezvous, and drops the ranks that still wait.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.close()
}

func (s *Server) close() {
	if s.closing {
		return
	}
	s.closing = true
	s.timer.Stop()
	s.decide(new(answer))
	s.serving.Done()
}

func (s *Server) decide(a *answer) {
	if s.verdict == nil {
		s.verdict = wire.Append(nil, a)
		close(s.decided)
	}
}

// Serve is the socket.Handler of the rendezvous.
func (s *Server) Serve(conn net.Conn, _ wire.Hello) {
	receive(conn, func(r *registration) *Server {
		if s.enter(r) {
			return s
		}
		return nil
	})
}

// receive reads a registration, and answers it from the server that enter has entered it at, if any.
func receive(conn net.Conn, enter func(*registration) *Server) {
	defer conn.Close()
	var r registration
	if wire.Read(patient{conn, waitFor(time.Minute)}, &r) != nil {
		return
	}
	if s := enter(&r); s != nil {
		s.answer(conn, &r)
	}
}

// seats reports whether a hub's rendezvous is the one for a registration. One that
// has failed is not, if the rank has since failed too, for want of reaching it.
func (s *Server) seats(r *registration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.seated[r.Rank] {
		return false
	}
	if s.seated[r.Rank] = true; s.verdict != nil && s.attempt < r.Attempt {
		s.came++
		s.closeIfAllTold()
		return false
	}
	return true
}

func (s *Server) answer(conn net.Conn, r *registration) {
	defer s.serving.Done()
	_ = conn.SetReadDeadline(time.Time{})
	go func() {
		for {
			var u update
			if wire.Read(conn, &u) != nil {
				u = update{Withdrawal: &withdrawal{Rank: r.Rank, Cause: failure.Died}}
			}
			if s.update(&u); u.Withdrawal != nil {
				return
			}
		}
	}()

	beat := time.NewTicker(liveness.HeartbeatInterval(r.Silence))
	defer beat.Stop()
	for {
		select {
		case <-beat.C:
			_ = conn.SetWriteDeadline(time.Now().Add(r.Silence))
			_ = wire.Write(conn, new(answer))
		case <-s.decided:
			_ = conn.SetWriteDeadline(time.Now().Add(r.Silence + time.Duration(len(s.verdict)*r.Size)*10*time.Nanosecond))
			_, _ = conn.Write(s.verdict)
			return
		}
	}
}

func (s *Server) enter(r *registration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		return false
	}
	s.serving.Add(1)
	if s.came++; s.came == 1 {
		s.first = *r
		s.timer.Stop()
	}
	if s.seated[r.Rank], s.attempt = true, max(s.attempt, r.Attempt); s.isHub {
		s.expected = comers(r.Hub, r.Size)
	} else {
		s.expected = max(s.expected, r.Size)
	}
	if r.Size != s.first.Size {
		s.conflict(r.Entries[0], "differing size: rank %d on %s gave size %d, rank %d on %s gave size %d",
			s.first.Rank, s.first.Entries[0].Card.Name, s.first.Size, r.Rank, r.Entries[0].Card.Name, r.Size)
	}
	s.add(r.Entries)
	s.closeIfAllTold()
	return true
}

func (s *Server) closeIfAllTold() {
	if s.verdict != nil && s.came >= s.expected {
		s.close()
	}
}

func (s *Server) conflict(e entry, format string, args ...any) {
	s.refuse(AbortError{Notice: &failure.Notice{Cause: failure.Mismatched, Rank: e.Rank, Detail: fmt.Sprintf(format, args...)}, Name: e.Card.Name})
}

func (s *Server) add(entries []entry) {
	for _, e := range entries {
		if earlier, taken := s.cards[e.Rank]; taken {
			s.conflict(e, "duplicate rank %d: it was given on %s and again on %s", e.Rank, earlier.Name, e.Card.Name)
		} else if e.Rank >= 0 && e.Rank < s.first.Size {
			s.cards[e.Rank] = e.Card
		}
	}
	if s.relay != nil {
		s.relay.pass(update{Entries: entries}, len(s.cards) == span(s.first.Hub, s.first.Size))
	} else if len(s.cards) == s.first.Size {
		roster := make(topo.PeerTable, len(s.cards))
		for rank, card := range s.cards {
			roster[rank] = card
		}
		s.decide(&answer{Roster: roster})
	}
}

// update takes more entries, or notes that a rank has withdrawn or died. Both only matter before the verdict.
func (s *Server) update(u *update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.verdict != nil {
		return
	}
	switch s.add(u.Entries); {
	case u.Withdrawal == nil || s.verdict != nil:
	case s.relay != nil:
		s.relay.pass(update{Withdrawal: u.Withdrawal}, true)
		time.AfterFunc(withdrawalWait/2, func() { s.giveUpRelay(u.Withdrawal) })
	default:
		s.leave(u.Withdrawal)
	}
	if s.isHub {
		s.closeIfAllTold()
	}
}

func (s *Server) leave(w *withdrawal) {
	if w.Parent != nil {
		s.refuse(AbortError{Notice: w.Parent, Name: s.cards[w.Parent.Rank].Name, OfParent: true})
		return
	}
	notice := &failure.Notice{Cause: w.Cause, Rank: w.Rank, Detail: w.Detail}
	if w.Cause != failure.Silent {
		notice.Absent = s.absent()
	}
	s.refuse(AbortError{Notice: notice, Name: s.cards[w.Rank].Name})
	if w.Cause != failure.Died && w.Cause != failure.OutOfDescriptors && !s.isHub {
		s.close() // the rest have had their time
	}
}

// absent lists the ranks that have not come. A hub that has relayed nothing stands for its ranks, who may be waiting for it.
func (s *Server) absent() (ranks []int) {
	all := topo.AllRanks(s.first.Size)
	came := func(rank int) bool {
		_, came := s.cards[rank]
		return came
	}
	for rank := 0; rank < len(all); rank++ {
		if came(rank) {
			continue
		}
		ranks = append(ranks, rank)
		if end := rank + span(rank, s.first.Size); s.isHub && !slices.ContainsFunc(all[rank:end], came) {
			rank = end - 1
		}
	}
	return ranks
}

func (s *Server) refuse(refusal AbortError) {
	if s.verdict == nil && !s.isHub {
		s.timer.Reset(linger)
	}
	s.decide(&answer{AbortError: refusal})
}
