package bootstrap

import (
	"context"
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

// Server is the rendezvous of one communicator, or one node of such a rendezvous that is a tree.
// It collects registrations, and gives all who register the same final answer.
type Server struct {
	// A tree node has no time limit, and after a failure it stays until all of its ranks have been told.
	// It can afford that, since it lasts no longer than the parent communicator.
	inTree bool
	// relay is nil if the server decides by itself. It is set before the first registration is entered.
	relay *relay

	mu         sync.Mutex // guards the fields down to expiry
	first      registration
	peers      map[int]topo.PeerInfo
	registered int          // connections that have registered
	expected   int          // connections in all, by the largest size that anyone gave
	visited    map[int]bool // the ranks and relays that have come to a tree node, or have missed it
	attempt    uint64       // the highest Slot.Attempt among them
	final      []byte       // the final answer, encoded; nil until the server has decided, and then it never changes
	closing    bool
	expiry     *time.Timer

	decided     context.Context // ends once final is set
	markDecided context.CancelFunc
	serving     sync.WaitGroup // counts the connections, the relay, and the server itself until it closes
	done        chan struct{}
}

// newServer returns a server that closes if no rank comes within lifetime.
// Once it has closed and answered all who came, it calls cleanUp.
func newServer(lifetime time.Duration, inTree bool, cleanUp func()) *Server {
	s := &Server{inTree: inTree, peers: make(map[int]topo.PeerInfo), visited: make(map[int]bool), done: make(chan struct{})}
	s.decided, s.markDecided = context.WithCancel(context.Background())
	s.serving.Add(1)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expiry = time.AfterFunc(lifetime, s.Close)
	stopWatching := socket.AfterShortage(s.reportShortage)
	go func() {
		s.serving.Wait()
		stopWatching()
		cleanUp()
		close(s.done)
	}()
	return s
}

// serveOn runs a rendezvous on a route of a port. When the rendezvous is over it gives up the caller's use of the port.
func serveOn(port *socket.Port, route wire.Route, secret wire.Secret, lifetime time.Duration) *Server {
	s := newServer(lifetime, false, func() {
		port.Unhandle(route)
		port.Close()
	})
	port.Handle(route, secret, func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		if r, ok := readRegistration(conn); ok && s.enter(r) {
			s.serve(conn, r)
		}
	})
	return s
}

func readRegistration(conn net.Conn) (r *registration, ok bool) {
	r = new(registration)
	return r, wire.Read(silenceReader{conn, quietWait(time.Minute)}, r) == nil
}

// Done is closed once the rendezvous is over and cleaned up.
func (s *Server) Done() <-chan struct{} { return s.done }

// Decided reports whether the rendezvous has its answer, after which it soon ends by itself.
func (s *Server) Decided() bool { return s.decided.Err() != nil }

// Close ends the rendezvous, and drops the ranks that still wait.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLocked()
}

// enter takes a registration, unless the server is closing. If it returns true, serve must follow.
func (s *Server) enter(r *registration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		return false
	}
	s.serving.Add(1)
	s.registered++
	if s.registered == 1 {
		s.first = *r
		s.expiry.Stop()
	}
	s.visited[r.Rank] = true
	s.attempt = max(s.attempt, r.Attempt)
	if s.inTree {
		s.expected = connectionsAt(r.Node, r.Size)
	} else {
		s.expected = max(s.expected, r.Size)
	}
	if r.Size != s.first.Size {
		s.conflict(r.Entries[0], "differing size: rank %d on %s gave size %d, rank %d on %s gave size %d",
			s.first.Rank, s.first.Entries[0].Info.Name, s.first.Size, r.Rank, r.Entries[0].Info.Name, r.Size)
	}
	s.add(r.Entries)
	s.closeIfAllTold()
	return true
}

// serve reads a connection's updates and sends it heartbeats, until it can send the final answer.
func (s *Server) serve(conn net.Conn, r *registration) {
	defer s.serving.Done()
	_ = conn.SetReadDeadline(time.Time{})
	go s.readUpdates(conn, r.Rank)

	heartbeat := time.NewTicker(liveness.HeartbeatInterval(r.Silence))
	defer heartbeat.Stop()
	for {
		select {
		case <-heartbeat.C:
			_ = conn.SetWriteDeadline(time.Now().Add(r.Silence))
			_ = wire.Write(conn, new(answer))
		case <-s.decided.Done():
			// All ranks get the peer table at once, so the deadline allows for all the copies at 100 MB/s.
			sending := time.Duration(len(s.final)*r.Size) * 10 * time.Nanosecond
			_ = conn.SetWriteDeadline(time.Now().Add(r.Silence + sending))
			_, _ = conn.Write(s.final)
			return
		}
	}
}

// readUpdates takes a connection's updates up to a withdrawal. A connection that ends counts as the death of its rank.
func (s *Server) readUpdates(conn net.Conn, rank int) {
	for {
		var u update
		if wire.Read(conn, &u) != nil {
			u = update{Withdrawal: &withdrawal{Rank: rank, Cause: failure.Died}}
		}
		s.update(&u)
		if u.Withdrawal != nil {
			return
		}
	}
}

// update takes more entries, or a withdrawal. Neither matters once the server has decided.
func (s *Server) update(u *update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.final != nil {
		return
	}
	s.add(u.Entries)
	switch {
	case u.Withdrawal == nil || s.final != nil:
	case s.relay != nil:
		s.relay.forwardWithdrawal(u.Withdrawal)
	default:
		s.withdraw(u.Withdrawal)
	}
	if s.inTree {
		s.closeIfAllTold()
	}
}

// deliver takes the final answer from the relay.
func (s *Server) deliver(a *answer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.decide(a)
	s.closeIfAllTold()
}

// reportShortage tells the ranks that have come that this process has no file descriptors for the rest. That frees
// the descriptors with which to tell those too. A tree node need not, since it is a rank and gives up as one.
func (s *Server) reportShortage(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inTree || s.registered == 0 || s.final != nil {
		return
	}
	s.expiry.Reset(linger)
	obstacle := fmt.Sprintf("the process that serves it needs a file descriptor for each of %d ranks: %v", s.expected, cause)
	s.decide(&answer{Obstacle: obstacle})
}

// The caller of each method below holds mu.

// add enters rows in the peer table. A server that has no relay decides when the table is full.
func (s *Server) add(entries []entry) {
	for _, e := range entries {
		if earlier, taken := s.peers[e.Rank]; taken {
			s.conflict(e, "duplicate rank %d: it was given on %s and again on %s", e.Rank, earlier.Name, e.Info.Name)
		} else if e.Rank >= 0 && e.Rank < s.first.Size {
			s.peers[e.Rank] = e.Info
		}
	}
	if s.relay != nil {
		s.relay.forwardEntries(entries, len(s.peers) == subtreeSize(s.first.Node, s.first.Size))
	} else if len(s.peers) == s.first.Size {
		table := make(topo.PeerTable, len(s.peers))
		for rank, info := range s.peers {
			table[rank] = info
		}
		s.decide(&answer{Peers: table})
	}
}

// withdraw fails the rendezvous because a rank has given up or died.
func (s *Server) withdraw(w *withdrawal) {
	if w.Parent != nil {
		s.abort(AbortError{Notice: w.Parent, Name: s.peers[w.Parent.Rank].Name, OfParent: true})
		return
	}
	notice := &failure.Notice{Cause: w.Cause, Rank: w.Rank, Detail: w.Detail}
	if w.Cause != failure.Silent {
		notice.Absent = s.absent()
	}
	s.abort(AbortError{Notice: notice, Name: s.peers[w.Rank].Name})
	if w.Cause != failure.Died && w.Cause != failure.OutOfDescriptors && !s.inTree {
		s.closeLocked() // a rank has tired of waiting, so the rest have had their time
	}
}

// absent lists the ranks that have not come. A tree node that has relayed
// nothing stands for its subtree, which may be waiting for it.
func (s *Server) absent() (ranks []int) {
	all := topo.AllRanks(s.first.Size)
	came := func(rank int) bool {
		_, came := s.peers[rank]
		return came
	}
	for rank := 0; rank < len(all); rank++ {
		if came(rank) {
			continue
		}
		ranks = append(ranks, rank)
		if end := rank + subtreeSize(rank, s.first.Size); s.inTree && !slices.ContainsFunc(all[rank:end], came) {
			rank = end - 1
		}
	}
	return ranks
}

// conflict fails the rendezvous because an entry does not fit the others.
func (s *Server) conflict(e entry, format string, args ...any) {
	notice := &failure.Notice{Cause: failure.Mismatched, Rank: e.Rank, Detail: fmt.Sprintf(format, args...)}
	s.abort(AbortError{Notice: notice, Name: e.Info.Name})
}

func (s *Server) abort(reason AbortError) {
	if s.final == nil && !s.inTree {
		s.expiry.Reset(linger)
	}
	s.decide(&answer{AbortError: reason})
}

// decide sets the final answer, unless there is one.
func (s *Server) decide(a *answer) {
	if s.final == nil {
		s.final = wire.Append(nil, a)
		s.markDecided()
	}
}

func (s *Server) closeIfAllTold() {
	if s.final != nil && s.registered >= s.expected {
		s.closeLocked()
	}
}

func (s *Server) closeLocked() {
	if s.closing {
		return
	}
	s.closing = true
	s.expiry.Stop()
	s.decide(new(answer))
	s.serving.Done()
}
