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

// Rendezvous is how a rank reaches its rendezvous.
type Rendezvous struct {
	Secret   wire.Secret // also becomes the new communicator's secret
	Loopback bool        // the rendezvous is on loopback, so all ranks are on this machine
	Dial     func(context.Context) (net.Conn, error)
}

// withdrawalWait is how long a rank that gives up waits to hear who was missing.
const withdrawalWait = time.Second

// Wait says how a rank waits at a rendezvous that falls silent.
type Wait struct {
	liveness.Limits
	Suspect func()                                  // is called, unless it is nil, once the silence has lasted for Suspicion
	Dial    func(context.Context) (net.Conn, error) // reaches the rendezvous afresh; may be nil
}

// quietWait is the Wait of a relay or a server, which warns of nothing.
func quietWait(silence time.Duration) Wait {
	return Wait{Limits: liveness.Limits{Suspicion: min(silence, 2*time.Second), Silence: silence}}
}

// Register enters a rank at the rendezvous behind conn, which it closes, and waits for the peer table.
// An error that concerns a rank is an *AbortError. If ctx ends the rank withdraws,
// and if the cause of that is an *AbortError, the other ranks are given it as the reason.
func Register(ctx context.Context, conn net.Conn, slot Slot, self topo.PeerInfo, wait Wait) (topo.PeerTable, error) {
	defer conn.Close()
	if err := wire.Write(conn, &registration{slot, self.Silence, []entry{{slot.Rank, self}}}); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() {
		why := failure.GaveUp(ctx, slot.Rank)
		w := withdrawal{Rank: slot.Rank, Cause: why.Cause, Detail: why.Detail}
		if abort, ok := errors.AsType[*AbortError](context.Cause(ctx)); ok {
			w.Parent = abort.Notice
		}
		_ = wire.Write(conn, &update{Withdrawal: &w})
		time.AfterFunc(withdrawalWait, func() { _ = conn.Close() })
	})
	defer stop()
	return awaitPeers(conn, slot, wait)
}

// awaitPeers reads answers until one is final.
func awaitPeers(conn net.Conn, slot Slot, wait Wait) (topo.PeerTable, error) {
	for {
		var a answer
		switch err := wire.Read(silenceReader{conn, wait}, &a); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, abandon(conn, slot, wait.Silence)
		case err != nil:
			return nil, fmt.Errorf("it went away before all ranks had come: %w", err)
		case a.Obstacle != "":
			return nil, errors.New(a.Obstacle)
		case a.Notice != nil:
			return nil, &a.AbortError
		case len(a.Peers) == slot.Size:
			return a.Peers, nil
		}
	}
}

// abandon leaves a silent rendezvous. It sends a withdrawal, so that the rendezvous does not take this rank for dead if it wakes.
// A tree node is itself a rank, and so can be blamed.
func abandon(conn net.Conn, slot Slot, silence time.Duration) error {
	if !slot.InTree {
		_ = wire.Write(conn, &update{Withdrawal: &withdrawal{Rank: slot.Rank, Cause: failure.TimedOut}})
		return fmt.Errorf("it has been silent for %v", silence)
	}
	_ = wire.Write(conn, &update{Withdrawal: &withdrawal{Rank: slot.Node, Cause: failure.Silent}})
	detail := fmt.Sprintf("those who met there heard nothing for %v", silence)
	return &AbortError{Notice: &failure.Notice{Cause: failure.Silent, Rank: slot.Node, Detail: detail}}
}

// silenceReader fails a read that lasts for the silence limit. It counts the time
// in short steps, so that a pause of this process counts as one step at most.
type silenceReader struct {
	net.Conn
	Wait
}

func (r silenceReader) Read(b []byte) (int, error) {
	n, err := r.readWithinLimit(b, r.Suspect)
	// After an outage the kernel may take as long again to send what was lost.
	if errors.Is(err, os.ErrDeadlineExceeded) && r.answersAfresh() {
		return r.readWithinLimit(b, nil)
	}
	return n, err
}

func (r silenceReader) readWithinLimit(b []byte, suspect func()) (n int, err error) {
	step := r.Suspicion / 4
	for silent := step; ; silent += step {
		_ = r.SetReadDeadline(time.Now().Add(step))
		n, err = r.Conn.Read(b)
		if !errors.Is(err, os.ErrDeadlineExceeded) || silent >= r.Silence {
			return n, err
		}
		if suspect != nil && silent >= r.Suspicion && r.Silence > r.Suspicion {
			suspect()
			suspect = nil
		}
	}
}

// answersAfresh reports whether a new connection shows that the rendezvous can be reached.
func (r silenceReader) answersAfresh() bool {
	if r.Dial == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), r.Suspicion/4)
	defer cancel()
	conn, err := r.Dial(ctx)
	if err != nil {
		return socket.Refused(err) // a rendezvous ends once it has written its answers, which may still be on their way
	}
	return conn.Close() == nil
}
