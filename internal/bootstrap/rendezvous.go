package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// At the rendezvous each rank sends a registration and waits. It hears empty
// answers while others are missing, and then the roster or why there is none.
// To give up it sends a withdrawal, which ends the rendezvous for all.

type registration struct {
	Slot
	Silence time.Duration
	Entries []entry // a rank's own, or those that a relay has so far
}

// Slot is a rank's place at a rendezvous.
type Slot struct {
	Rank, Size int

	InTree  bool   // without which the rest is zero
	Hub     int    // the rank that the registration goes to
	Above   []int  // the parent's ranks for the hubs from there to the first rank
	Attempt uint64 // counts this rank's tries to make the same child
}

type entry struct {
	Rank int
	Card topo.PeerInfo
}

func (r *registration) Fields(c *wire.Codec) {
	wire.Number(c, &r.Rank)
	wire.Number(c, &r.Size)
	wire.Number(c, &r.Hub)
	c.Bool(&r.InTree)
	wire.List(c, &r.Above, wire.Number)
	wire.Number(c, &r.Attempt)
	wire.Number(c, &r.Silence)
	entries(c, &r.Entries)
	c.Require(r.Rank >= 0 && r.Rank < r.Size && r.Size <= topo.MaxRanks &&
		r.Hub >= 0 && r.Hub <= r.Rank && (r.Hub > 0) == (len(r.Above) > 0) && len(r.Entries) > 0)
}

func entries(c *wire.Codec, list *[]entry) {
	wire.List(c, list, func(c *wire.Codec, e *entry) {
		wire.Number(c, &e.Rank)
		e.Card.Fields(c)
	})
}

// update follows a registration.
type update struct {
	Entries    []entry // more of a relay's
	Withdrawal *withdrawal
}

func (u *update) Fields(c *wire.Codec) {
	entries(c, &u.Entries)
	wire.Optional(c, &u.Withdrawal)
}

type withdrawal struct {
	Rank   int
	Cause  failure.Cause
	Detail string
	Parent *failure.Notice // what befell the communicator that this one comes from, if that is why
}

func (w *withdrawal) Fields(c *wire.Codec) {
	wire.Number(c, &w.Rank)
	wire.Number(c, &w.Cause)
	c.String(&w.Detail)
	wire.Optional(c, &w.Parent)
}

type answer struct {
	Roster topo.PeerTable
	AbortError
	Obstacle string // why the rendezvous cannot go on, if no rank is to blame
}

func (a *answer) Fields(c *wire.Codec) {
	wire.List(c, (*[]topo.PeerInfo)(&a.Roster), func(c *wire.Codec, card *topo.PeerInfo) { card.Fields(c) })
	wire.Optional(c, &a.Notice)
	c.String(&a.Name)
	c.Bool(&a.OfParent)
	c.String(&a.Obstacle)
}

// AbortError is why a communicator was not made.
type AbortError struct {
	*failure.Notice
	Name     string // of the host of Rank, if it is known
	OfParent bool   // the notice is in the ranks of the communicator that it was to come from
	InDoubt  bool   // the other ranks may have made it all the same
}

func (r *AbortError) Error() string {
	return fmt.Sprintf("rendezvous failed because of rank %d", r.Rank)
}

// withdrawalWait is how long a rank that gives up waits to hear who was missing.
const withdrawalWait = time.Second

// Wait says how a rank waits at a rendezvous that falls silent.
type Wait struct {
	liveness.Limits
	Suspect func()                                  // is called, unless it is nil, once the silence has lasted for Suspicion
	Dial    func(context.Context) (net.Conn, error) // reaches the rendezvous afresh
}

// waitFor is the Wait of a hub or a server, which warns of nothing.
func waitFor(silence time.Duration) Wait {
	return Wait{Limits: liveness.Limits{Suspicion: min(silence, 2*time.Second), Silence: silence}}
}

// Register enters a rank at the rendezvous behind conn, which it closes, and
// waits for the roster. An error that concerns a rank is a *Refusal, and one
// that is the cause of ctx's end is passed on to the other ranks.
func Register(ctx context.Context, conn net.Conn, seat Slot, card topo.PeerInfo, wait Wait) (topo.PeerTable, error) {
	defer conn.Close()
	if err := wire.Write(conn, &registration{seat, card.Silence, []entry{{seat.Rank, card}}}); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() {
		why := failure.GaveUp(ctx, seat.Rank)
		w := withdrawal{Rank: seat.Rank, Cause: why.Cause, Detail: why.Detail}
		if refusal, ok := errors.AsType[*AbortError](context.Cause(ctx)); ok {
			w.Parent = refusal.Notice
		}
		_ = wire.Write(conn, &update{Withdrawal: &w})
		time.AfterFunc(withdrawalWait, func() { _ = conn.Close() })
	})()
	return awaitRoster(conn, seat, wait)
}

func awaitRoster(conn net.Conn, seat Slot, wait Wait) (topo.PeerTable, error) {
	for {
		var a answer
		switch err := wire.Read(patient{conn, wait}, &a); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, abandon(conn, seat, wait.Silence)
		case err != nil:
			return nil, fmt.Errorf("it went away before all ranks had come: %w", err)
		case a.Obstacle != "":
			return nil, errors.New(a.Obstacle)
		case a.Notice != nil:
			return nil, &a.AbortError
		case len(a.Roster) == seat.Size:
			return a.Roster, nil
		}
	}
}

// abandon leaves a silent rendezvous, which should not take this rank for dead if it wakes.
func abandon(conn net.Conn, seat Slot, silence time.Duration) error {
	if !seat.InTree {
		_ = wire.Write(conn, &update{Withdrawal: &withdrawal{Rank: seat.Rank, Cause: failure.TimedOut}})
		return fmt.Errorf("it has been silent for %v", silence)
	}
	_ = wire.Write(conn, &update{Withdrawal: &withdrawal{Rank: seat.Hub, Cause: failure.Silent}})
	return &AbortError{Notice: &failure.Notice{Cause: failure.Silent, Rank: seat.Hub, Detail: fmt.Sprintf("those who met there heard nothing for %v", silence)}}
}

// patient reads with a limit on silence, in steps, so that time for which this
// process was stopped counts as one step at most.
type patient struct {
	net.Conn
	Wait
}

func (p patient) Read(b []byte) (int, error) {
	n, err := p.readWithinLimit(b, p.Suspect)
	// After an outage the kernel may take as long again to send what was lost.
	if errors.Is(err, os.ErrDeadlineExceeded) && p.answersAfresh() {
		return p.readWithinLimit(b, nil)
	}
	return n, err
}

func (p patient) readWithinLimit(b []byte, suspect func()) (n int, err error) {
	step := p.Suspicion / 4
	for silent := step; ; silent += step {
		_ = p.SetReadDeadline(time.Now().Add(step))
		n, err = p.Conn.Read(b)
		if !errors.Is(err, os.ErrDeadlineExceeded) || silent >= p.Silence {
			return n, err
		}
		if suspect != nil && silent >= p.Suspicion && p.Silence > p.Suspicion {
			suspect()
			suspect = nil
		}
	}
}

func (p patient) answersAfresh() bool {
	if p.Dial == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), p.Suspicion/4)
	defer cancel()
	conn, err := p.Dial(ctx)
	if err != nil {
		return socket.Refused(err) // A rendezvous ends once it has written its answers, which may still be on their way.
	}
	return conn.Close() == nil
}
