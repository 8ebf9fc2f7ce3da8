package onesided

import (
	"container/list"
	"context"
	"sync"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// EventKind says what has happened.
type EventKind int

// The kinds of event.
const (
	// Linked says that a link is up, whichever end asked for it.
	Linked EventKind = iota + 1
	// Unlinked says that a link has ended, and that all it held is freed.
	Unlinked
	// Notified says that a peer's transfer with a note is complete.
	Notified
)

// Event is something that an agent tells its application.
type Event struct {
	Kind   EventKind
	Peer   string
	Region string // of Notified
	Note   []byte // of Notified
	Err    error  // of Unlinked: nil if both ends agreed on it, and [ErrStale] among others if the peer has died
}

// maxUnread bounds both unread notifications, past which transfers with a note are
// refused, and the other unread events, of which the oldest is then dropped.
const maxUnread = 1 << 14

type eventQueue struct {
	mu       sync.Mutex
	all      list.List       // of Event
	ofLinks  []*list.Element // those that may be dropped
	reserved int

	// news holds a token while an event is unread. The token wakes one reader, which passes it on if more is left.
	// Waking every reader for each event would cost the product of their numbers.
	news chan struct{}
	over chan struct{} // closed once no more events will come
}

func newEventQueue() *eventQueue {
	return &eventQueue{news: make(chan struct{}, 1), over: make(chan struct{})}
}

func (q *eventQueue) add(e Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if added := q.all.PushBack(e); e.Kind != Notified {
		if q.ofLinks = append(q.ofLinks, added); len(q.ofLinks) > maxUnread {
			q.take(q.ofLinks[0])
		}
	}
	q.announce()
}

func (q *eventQueue) take(first *list.Element) Event {
	e := q.all.Remove(first).(Event)
	if e.Kind != Notified {
		q.ofLinks = q.ofLinks[1:]
	}
	return e
}

func (q *eventQueue) announce() {
	select {
	case q.news <- struct{}{}:
	default:
	}
}

// reserve sets room aside for a transfer's notification, until unreserve.
func (q *eventQueue) reserve() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.all.Len()-len(q.ofLinks)+q.reserved >= maxUnread {
		return false
	}
	q.reserved++
	return true
}

func (q *eventQueue) unreserve() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.reserved--
}

func (q *eventQueue) close() { close(q.over) }

// next takes the oldest event, if there is one.
func (q *eventQueue) next() (e Event, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.all.Len() == 0 {
		return Event{}, false
	}
	e = q.take(q.all.Front())
	if q.all.Len() > 0 {
		q.announce()
	}
	return e, true
}

// NextEvent waits for the oldest event that has not been read. After [Agent.Close] it returns the rest, and then [ErrClosed].
func (a *Agent) NextEvent(ctx context.Context) (Event, error) {
	if ctx == nil {
		return Event{}, during(errNilContext, "NextEvent")
	}
	for {
		over := operation.Ended(a.events.over) // read first, so that no event can come after the look below
		e, found := a.events.next()
		switch {
		case found:
			return e, nil
		case over:
			return Event{}, during(ErrClosed, "NextEvent")
		}
		select {
		case <-a.events.news:
		case <-a.events.over:
		case <-ctx.Done():
			return Event{}, during(ctx.Err(), "NextEvent")
		}
	}
}
