package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// At the rendezvous each rank sends a registration and waits. It hears empty
// answers while others are missing, and then the roster or why there is none.
// To give up it sends a withdrawal, which ends the rendezvous for all.

type registration struct {
	Rank, Size int
	Card       Card
}

func (r *registration) Fields(c *wire.Codec) {
	wire.Number(c, &r.Rank)
	wire.Number(c, &r.Size)
	r.Card.Fields(c)
}

type withdrawal struct {
	Cause  failure.Cause
	Parent *failure.Notice // what befell the communicator that this one comes from, if that is why
}

func (w *withdrawal) Fields(c *wire.Codec) {
	wire.Number(c, &w.Cause)
	wire.Optional(c, &w.Parent)
}

type answer struct {
	Roster Roster
	Refusal
}

func (a *answer) Fields(c *wire.Codec) {
	wire.List(c, (*[]Card)(&a.Roster), func(c *wire.Codec, card *Card) { card.Fields(c) })
	wire.Optional(c, &a.Notice)
	c.String(&a.Name)
	c.Bool(&a.OfParent)
}

// Refusal is why a communicator was not made.
type Refusal struct {
	*failure.Notice
	Name     string // of the host of Rank, if it is known
	OfParent bool   // the notice is in the ranks of the communicator that it was to come from
	InDoubt  bool   // the other ranks may have made it all the same
}

func (r *Refusal) Error() string { return fmt.Sprintf("rendezvous failed because of rank %d", r.Rank) }

// withdrawalWait is how long a rank that gives up waits to hear who was missing.
const withdrawalWait = time.Second

// Register enters a rank at the rendezvous behind conn, which it closes, and
// waits for the roster. An error that concerns a rank is a *Refusal, and one
// that is the cause of ctx's end is passed on to the other ranks.
func Register(ctx context.Context, conn net.Conn, rank, size int, card Card) (Roster, error) {
	defer conn.Close()
	if err := wire.Write(conn, &registration{rank, size, card}); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() {
		w := withdrawal{Cause: failure.CauseOf(ctx.Err())}
		if refusal, ok := errors.AsType[*Refusal](context.Cause(ctx)); ok {
			w.Parent = refusal.Notice
		}
		_ = wire.Write(conn, &w)
		time.AfterFunc(withdrawalWait, func() { _ = conn.Close() })
	})()
	for {
		var a answer
		switch err := wire.Read(patient{conn, card.Silence}, &a); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, fmt.Errorf("it has been silent for %v", card.Silence)
		case err != nil:
			return nil, fmt.Errorf("it went away before all ranks had come: %w", err)
		case a.Notice != nil:
			return nil, &a.Refusal
		case len(a.Roster) == size:
			return a.Roster, nil
		}
	}
}

// patient reads with a limit on silence, in steps, so that time for which this
// process was stopped counts as one step at most.
type patient struct {
	net.Conn
	limit time.Duration
}

func (p patient) Read(b []byte) (n int, err error) {
	const steps = 4
	for range steps {
		_ = p.SetReadDeadline(time.Now().Add(p.limit / steps))
		if n, err = p.Conn.Read(b); !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return n, err
}
