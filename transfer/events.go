package transfer

import (
	"container/list"
	"context"
	"fmt"
	"sync"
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

func (k EventKind) String() string {
	if k < Linked || k > Notified {
		return fmt.Sprintf("EventKind(%d)", int(k))
	}
	return [...]string{Linked: "linked", Unlinked: "unlinked", Notified: "notified"}[k]
}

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
	news     chan struct{}   // closed at the next change, if anyone waits
	reserved int
	over     bool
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
	if q.news != nil {
		close(q.news)
		q.news = nil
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

func (q *eventQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.over = true
	q.announce()
}

// next returns the oldest event, or a channel to wait on, or neither if no more will come.
func (q *eventQueue) next() (*Event, <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if first := q.all.Front(); first != nil {
		return new(q.take(first)), nil
	}
	if q.news == nil && !q.over {
		q.news = make(chan struct{})
	}
	return nil, q.news
}

// NextEvent waits for the oldest event that has not been read. After [Agent.Close] it returns the rest, and then [ErrClosed].
func (a *Agent) NextEvent(ctx context.Context) (Event, error) {
	if ctx == nil {
		return Event{}, during(errNilContext, "NextEvent")
	}
	for {
		switch e, news := a.events.next(); {
		case e != nil:
			return *e, nil
		case news == nil:
			return Event{}, during(ErrClosed, "NextEvent")
		default:
			select {
			case <-news:
			case <-ctx.Done():
				return Event{}, during(ctx.Err(), "NextEvent")
			}
		}
	}
}
