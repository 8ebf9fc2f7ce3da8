package onesided

import (
	"container/list"
	"context"
	"sync"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// EventKind says what has happened.
type EventKind int

// The kinds of event, which package transfer documents.
const (
	Linked EventKind = iota + 1
	Unlinked
	Notified
	Expired
)

// Event is something that an agent tells its application.
type Event struct {
	Kind   EventKind
	Peer   string
	Region string // of Notified and Expired
	Grant  string // of Expired
	Note   []byte // of Notified
	Err    error  // of Unlinked
}

// maxUnread bounds both unread notifications, past which transfers with a note are
// refused, and the other unread events, of which the oldest is then dropped.
const maxUnread = 1 << 14

// eventQueue holds the events that the application has not read. It is safe for concurrent use.
type eventQueue struct {
	mu         sync.Mutex      // guards the next three fields
	all        list.List       // of Event
	linkEvents []*list.Element // the events among them that are no notifications, which may be dropped
	reserved   int             // notifications that transfers in progress may still add

	// unread holds a token while an event is unread. The token wakes one reader, which passes it on if more is left.
	// Waking every reader for each event would cost the product of their numbers.
	unread chan struct{}
	closed chan struct{} // closed once no more events will come
}

func newEventQueue() *eventQueue {
	return &eventQueue{unread: make(chan struct{}, 1), closed: make(chan struct{})}
}

func (q *eventQueue) add(e Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	added := q.all.PushBack(e)
	if e.Kind != Notified {
		q.linkEvents = append(q.linkEvents, added)
		if len(q.linkEvents) > maxUnread {
			q.take(q.linkEvents[0])
		}
	}
	q.signal()
}

// take removes an event, which must be the oldest of its sort: of the notifications, or of the others.
func (q *eventQueue) take(first *list.Element) Event {
	e := q.all.Remove(first).(Event)
	if e.Kind != Notified {
		q.linkEvents = q.linkEvents[1:]
	}
	return e
}

func (q *eventQueue) signal() {
	select {
	case q.unread <- struct{}{}:
	default:
	}
}

// reserve sets room aside for a transfer's notification, until unreserve.
func (q *eventQueue) reserve() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.all.Len()-len(q.linkEvents)+q.reserved >= maxUnread {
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

func (q *eventQueue) close() { close(q.closed) }

// next takes the oldest event, if there is one.
func (q *eventQueue) next() (e Event, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.all.Len() == 0 {
		return Event{}, false
	}
	e = q.take(q.all.Front())
	if q.all.Len() > 0 {
		q.signal()
	}
	return e, true
}

// NextEvent waits for the oldest unread event. After Close it returns the rest, and then [ErrClosed].
func (a *Agent) NextEvent(ctx context.Context) (Event, error) {
	if ctx == nil {
		return Event{}, inCall(errNilContext, "NextEvent")
	}
	for {
		over := operation.Ended(a.events.closed) // read first, so that no event can come after the call of next
		e, found := a.events.next()
		switch {
		case found:
			return e, nil
		case over:
			return Event{}, inCall(ErrClosed, "NextEvent")
		}
		select {
		case <-a.events.unread:
		case <-a.events.closed:
		case <-ctx.Done():
			return Event{}, inCall(ctx.Err(), "NextEvent")
		}
	}
}
