package link

import (
	"errors"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// RemoteRead is some one-sided reads in flight. Unlike frames, they do not outlive their connection:
// if that is lost, whoever asked for them must ask again.
type RemoteRead struct {
	link       *Link
	pending    transport.PendingRead
	connection uint64 // the number of the connection that carries them
	began      time.Time
}

// cancelWait is how long reads that are not wanted any more get to land, before their connection is given up to stop them.
const cancelWait = 50 * time.Millisecond

var errReadsStopped = errors.New("RDMA reads had to be stopped")

// ReadRemote starts to read pieces of the peer's registered memory. It returns nil and no error if there is no room yet,
// and transport.ErrNoRail if the present connection cannot read between the two memories.
func (l *Link) ReadRemote(into transport.Registration, from *transport.RemoteMemory, pieces []memory.Piece) (*RemoteRead, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	reader, ok := l.stream.(transport.RemoteReader)
	if !l.connected() || !ok {
		return nil, transport.ErrNoRail
	}
	pending, err := reader.ReadRemote(into, from, pieces)
	if err != nil && !errors.Is(err, transport.ErrNoRail) {
		l.lose(err)
	}
	if err != nil || pending == nil {
		return nil, err
	}
	return &RemoteRead{l, pending, l.connections, time.Now()}, nil
}

// Done reports whether the reads have landed. After an error, no more of them will.
func (r *RemoteRead) Done() (bool, error) { return r.poll(r.began, r.link.set.Patience, errStalled) }

// Cancel returns once none of the reads can land any more.
func (r *RemoteRead) Cancel() {
	began := time.Now()
	for {
		if done, err := r.poll(began, cancelWait, errReadsStopped); done || err != nil {
			return
		}
		time.Sleep(50 * time.Microsecond)
	}
}

// poll looks at the reads once. If they have failed or are late it drops their connection, which is the only way to stop them.
func (r *RemoteRead) poll(since time.Time, limit time.Duration, late error) (bool, error) {
	l := r.link
	l.mu.Lock()
	defer l.mu.Unlock()
	done, err := r.pending.Done()
	if done || !l.connected() || l.connections != r.connection { // an earlier connection is closed already
		return done, err
	}
	switch waited := time.Since(since); {
	case err != nil:
	case waited > limit:
		err = late
	case waited > l.set.Stall && l.stream.Stalled():
		l.searchForDetour()
	}
	if err != nil {
		l.lose(err)
	}
	return false, err
}
