package engine

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// work is the engine as package progress sees it. It implements progress.Work and progress.Sweepable.
type work Engine

func (w *work) Idle() bool { return (*Engine)(w).idle() }

func (w *work) Pass() bool {
	if w.health.halted() {
		return false
	}
	w.thread.PollDevice(w.requests.programs > 0 || w.expectsMore || w.replayer != nil)
	if w.replayer != nil && (*Engine)(w).admitReplay() {
		return true
	}
	moved := w.collectives.advance()
	if w.messages.anyHeld() {
		moved = w.messages.advanceHeld() || moved
	}
	if !w.endpoint.Busy() {
		return moved
	}
	if w.endpoint.Transmit() || moved {
		return true
	}
	if !w.endpoint.Receive() {
		return false
	}
	// Answers must leave before the caller does, and they can travel with the plan's next messages.
	w.collectives.advance()
	w.endpoint.Transmit()
	return true
}

// LastPass reads first and transmits last. A read that finds no frame may still take in an acknowledgement
// or a ping, which no poll would show again, and only a transmit acts on those.
func (w *work) LastPass() bool {
	w.endpoint.Sweep()
	return w.Pass() || !w.health.halted() && w.endpoint.Transmit()
}

// Stalled has the flight recorder time the waiting operations, which it may have passed over as small.
func (w *work) Stalled(idleSince time.Time) {
	w.expectsMore = false
	began := recorder.At(idleSince)
	if op := w.collectives.running; op != nil && op.began == 0 {
		op.began = began
	}
	w.requests.timeMessages(began)
}

func (w *work) Awaited() int {
	if w.endpoint.Busy() || w.messages.anyHeld() || w.replayer != nil {
		return transport.Anyone
	}
	return w.collectives.blockedOn()
}

func (w *work) Review(idleSince time.Time) time.Duration { return (*Engine)(w).review(idleSince) }

func (w *work) Sockets() []unix.PollFd { return w.endpoint.Sockets() }

func (w *work) Sweep() (atRest bool) {
	w.endpoint.Sweep()
	return w.requests.idle() && !w.endpoint.NeedsSweep()
}
