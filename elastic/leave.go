package elastic

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// spareWait is ample for a spare whose member has left to reach the next door.
const spareWait = time.Second

// Close leaves the group, which goes on without this member if it has steps left. Later calls return nil.
//
// If this is the last member and a spare waits, Close saves the state once more and hands it over, and the spare
// goes on from there. If no one goes on, the job is over, and later newcomers get [ErrJobOver].
//
// Close does as [Group.Suspend] if the program has evidently been cut short: during a panic, or if the context
// of its last Open or Step was cancelled with a cause, as [os/signal.NotifyContext] does on a signal.
func (g *Group) Close() error {
	if g.inStep || isPanicking() || wasInterrupted(g.lastContext) {
		return g.Suspend()
	}
	return g.leave(directory.Closed)
}

// Suspend is Close for a member that stops before the job is done, as on preemption or after an error between steps.
// If no one goes on, the job is not over, and the next process to come starts it again from its own state.
func (g *Group) Suspend() error { return g.leave(directory.Failed) }

// Finish is Close for a member that knows the job to be over. Spares get [ErrJobOver] in place of the state.
// A program needs it only if a spare could not tell from the state that no steps are left. Every member calls it.
func (g *Group) Finish() error {
	if g.inStep || isPanicking() {
		return g.Suspend()
	}
	g.finished = true
	return g.leave(directory.Closed)
}

// leave ends the membership at the program's request. The member's record keeps the given phase.
func (g *Group) leave(last directory.Phase) error {
	if g.err != nil {
		return nil
	}
	if g.inStep { // this is a deferred call, and apply may have changed half of the state
		g.holds = noState
	}
	g.err = fmt.Errorf("elastic: Step: %w", tutti.ErrClosed) // for later calls
	return g.shutDown(last)
}

// wasInterrupted reports whether a context was cancelled with a cause, such as a signal or another goroutine's error.
// A plain cancellation does not count, since one follows any call with a deadline.
func wasInterrupted(ctx context.Context) bool {
	return ctx.Err() != nil && !errors.Is(ctx.Err(), context.Cause(ctx))
}

// isPanicking reports whether the caller runs in a deferred call during a panic. Unlike recover, it lets the panic go on.
func isPanicking() bool {
	var callers [32]uintptr // a deferred function is seldom more than a few calls away
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	for {
		frame, more := frames.Next()
		if frame.Function == "runtime.gopanic" {
			return true
		}
		if !more {
			return false
		}
	}
}

// fail leaves the group because of an error, and returns that.
func (g *Group) fail(call string, err error) error {
	g.err = fmt.Errorf("elastic: %s: %w", call, err)
	if errors.Is(err, ErrSuperseded) {
		g.holds = noState
		g.deregister()
	}
	_ = g.shutDown(directory.Failed) // the first error says more
	return g.err
}

// shutDown hands the state over if a spare waits, and frees all that the member holds. It returns the error of
// closing the communicator.
func (g *Group) shutDown(last directory.Phase) (err error) {
	g.stopWatch()
	if !g.finished && !g.wasLate() {
		g.handOver()
	}
	g.door.close(g.finished)
	if g.registration != nil {
		g.closing.Go(func() { g.registration.close(last) })
	}
	if g.comm != nil {
		err = g.comm.Close()
		g.comm = nil
	}
	g.closing.Wait()
	if g.leaving { // the communicator was not the program's
		return nil
	}
	return err
}

func (g *Group) deregister() {
	if g.registration != nil {
		g.registration.deregister()
	}
}

// handOver sees that the state does not leave with this member while a spare waits for it.
//
// No member knows whether it is the last, since the others may be closing too. So it calls them to a repair, in which
// each says whether it stays. If none does, they admit spares together. A member that is too busy to come soon is
// still there when this one has gone, and then has the spares at its own door.
func (g *Group) handOver() {
	expectsSpare := len(g.door.waiting()) > 0 || time.Since(g.sawSpare) < spareWait
	if g.comm == nil || g.holds != currentState || !expectsSpare {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxAdmission*g.settings.Suspicion())
	defer cancel()
	g.leaving = true
	g.markBroken()
	for waited := time.Duration(0); waited < spareWait; {
		if err := g.ensureSynced(ctx); err != nil {
			g.settings.Log.Info("tutti: leaving the state to the other members", "error", err)
			break
		}
		if g.hasSuccessor {
			return
		}
		maxSize := min(g.comm.Size()+g.maxSize, topo.MaxRanks) // those that leave take up no room
		p, err := g.poll(ctx, maxSize)
		if p.admissible > 0 {
			if !g.saveLastState() {
				return
			}
			err = g.admit(ctx, p, maxSize)
		} else {
			socket.Sleep(ctx, retryInterval)
			waited += retryInterval
		}
		if err != nil {
			g.markBroken()
		}
	}
	if ctx.Err() != nil {
		g.settings.Log.Warn("tutti: handing the state over to a spare took too long")
	}
}

// saveLastState saves the state for a spare, and reports whether that worked. It comes before the spare is admitted,
// since one that gets no state is of no use.
func (g *Group) saveLastState() bool {
	if g.lastState != nil {
		return true
	}
	state, err := g.config.State.MarshalBinary()
	if err != nil {
		g.settings.Log.Warn("tutti: cannot save the state for the spare that waits", "error", err)
		return false
	}
	g.lastState = state
	return true
}
