package control

import (
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// linger is how long a failed rendezvous stays to tell late ranks why.
const linger = time.Second

// Server is a rendezvous. It serves one communicator, and has no part in it afterwards.
type Server struct {
	mu       sync.Mutex
	first    registration
	cards    map[int]Card
	expected int           // the largest size that anyone gave
	came     int           // connections that registered
	verdict  []byte        // the final answer, encoded
	decided  chan struct{} // closed once there is a verdict
	closing  bool
	stays    bool // after a failure, until every rank has been told
	timer    *time.Timer
	serving  sync.WaitGroup
	done     chan struct{}
}

// NewServer returns a rendezvous that ends by itself if no rank comes within
// lifetime. Once it has answered all who came, it calls cleanUp.
func NewServer(lifetime time.Duration, cleanUp func()) *Server {
	s := &Server{cards: make(map[int]Card), decided: make(chan struct{}), done: make(chan struct{})}
	s.serving.Add(1) // until it closes
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(lifetime, s.Close)
	go func() {
		s.serving.Wait()
		cleanUp()
		close(s.done)
	}()
	return s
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

// Serve is the port.Handler of the rendezvous.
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
	if wire.Read(patient{conn, time.Minute}, &r) != nil || r.Rank < 0 || r.Rank >= r.Size {
		return
	}
	if s := enter(&r); s != nil {
		s.answer(conn, &r)
	}
}

func (s *Server) has(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, came := s.cards[rank]
	return came
}

func (s *Server) answer(conn net.Conn, r *registration) {
	defer s.serving.Done()
	_ = conn.SetReadDeadline(time.Time{})
	go func() {
		w := withdrawal{Cause: failure.Died}
		_ = wire.Read(conn, &w)
		s.leave(r, &w)
	}()

	beat := time.NewTicker(heartbeatInterval(r.Card.Silence))
	defer beat.Stop()
	for {
		select {
		case <-beat.C:
			_ = conn.SetWriteDeadline(time.Now().Add(r.Card.Silence))
			_ = wire.Write(conn, new(answer))
		case <-s.decided:
			_ = conn.SetWriteDeadline(time.Now().Add(r.Card.Silence + time.Duration(len(s.verdict)*r.Size)*10*time.Nanosecond))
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
	s.expected = max(s.expected, r.Size)
	conflict := func(format string, args ...any) {
		s.fail(r, &failure.Notice{Cause: failure.Mismatched, Detail: fmt.Sprintf(format, args...)})
	}
	switch earlier, taken := s.cards[r.Rank]; {
	case r.Size != s.first.Size:
		conflict("differing size: rank %d on %s gave size %d, rank %d on %s gave size %d",
			s.first.Rank, s.first.Card.Name, s.first.Size, r.Rank, r.Card.Name, r.Size)
	case taken:
		conflict("duplicate rank %d: it was given on %s and again on %s", r.Rank, earlier.Name, r.Card.Name)
	default:
		s.cards[r.Rank] = r.Card
	}
	if len(s.cards) == s.first.Size {
		roster := make(Roster, len(s.cards))
		for rank, card := range s.cards {
			roster[rank] = card
		}
		s.decide(&answer{Roster: roster})
	}
	if s.verdict != nil && s.came >= s.expected {
		s.close()
	}
	return true
}

// leave notes that a rank has withdrawn or died, which only matters before the verdict.
func (s *Server) leave(r *registration, w *withdrawal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.verdict != nil {
		return
	}
	if w.Parent != nil {
		s.refuse(Refusal{Notice: w.Parent, Name: s.cards[w.Parent.Rank].Name, OfParent: true})
		return
	}
	notice := &failure.Notice{Cause: w.Cause}
	for rank := range r.Size {
		if _, came := s.cards[rank]; !came {
			notice.Absent = append(notice.Absent, rank)
		}
	}
	if s.fail(r, notice); w.Cause != failure.Died && !s.stays {
		s.close() // the rest have had their time
	}
}

func (s *Server) fail(r *registration, notice *failure.Notice) {
	notice.Rank = r.Rank
	s.refuse(Refusal{Notice: notice, Name: r.Card.Name})
}

func (s *Server) refuse(refusal Refusal) {
	if s.verdict == nil && !s.stays {
		s.timer.Reset(linger)
	}
	s.decide(&answer{Refusal: refusal})
}
