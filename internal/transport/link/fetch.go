package link

import (
	"errors"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// Fetch is some RDMA reads in flight. Unlike frames they do not outlive their path: whoever asked must ask again.
type Fetch struct {
	link   *Link
	ticket verbs.Ticket
	began  time.Time
}

// recallWait is how long reads that are no longer wanted get to land, before their path is given up to stop them.
const recallWait = 50 * time.Millisecond

var errRecalled = errors.New("RDMA reads had to be stopped")

// Fetch starts to read pieces of the peer's memory. It returns nil and no error if there is no room yet.
func (l *Link) Fetch(into *verbs.Memory, from *verbs.Remote, pieces []memory.Piece) (*Fetch, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || l.stream == nil {
		return nil, verbs.ErrNoRail
	}
	ticket, err := l.stream.Fetch(into, from, pieces)
	if err != nil && !errors.Is(err, verbs.ErrNoRail) {
		l.lose(err)
	}
	if err != nil || ticket.Stream == nil {
		return nil, err
	}
	return &Fetch{l, ticket, time.Now()}, nil
}

// Done reports whether the reads have landed. After an error, no more of them will.
func (f *Fetch) Done() (bool, error) { return f.within(f.began, f.link.set.Stall, errSilent) }

// Cancel returns once none of the reads can land any more.
func (f *Fetch) Cancel() {
	for began := time.Now(); ; time.Sleep(50 * time.Microsecond) {
		if done, err := f.within(began, recallWait, errRecalled); done || err != nil {
			return
		}
	}
}

func (f *Fetch) within(since time.Time, limit time.Duration, late error) (bool, error) {
	l := f.link
	l.mu.Lock()
	defer l.mu.Unlock()
	done, err := f.ticket.Done()
	if !done && err == nil && time.Since(since) > limit {
		err = late
	}
	if err != nil && l.connected() && l.stream == f.ticket.Stream { // any other stream is closed already
		l.lose(err)
	}
	return done, err
}
