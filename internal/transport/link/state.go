package link

import "slices"

// State is where a link is in its life.
type State uint8

// The states.
const (
	Connecting State = iota
	Ready
	Recovering // its connection is lost, and what was in flight is kept for the next
	Unlinking  // it has announced its end, and waits for the peer to confirm that all has come
	Closed
	Failed
)

func (s State) String() string {
	return [...]string{"connecting", "ready", "recovering", "unlinking", "closed", "failed"}[s]
}

// successors lists the states that may follow each.
var successors = [...][]State{
	Connecting: {Ready, Failed, Closed},
	Ready:      {Recovering, Unlinking, Failed, Closed},
	Recovering: {Ready, Unlinking, Failed, Closed},
	Unlinking:  {Recovering, Failed, Closed},
	Failed:     {Closed},
	Closed:     nil,
}

// enter changes a link's state, and starts what the new one needs. It reports false, and does nothing, if next cannot follow.
func (l *Link) enter(next State) bool {
	previous := l.state
	if !slices.Contains(successors[previous], next) {
		return false
	}
	l.state = next
	l.ticks = 0
	if l.stopDialing != nil {
		l.stopDialing()
		l.stopDialing = nil
	}
	if previous == Connecting {
		l.stats.Link.Record(next == Ready, l.began)
		defer close(l.settled)
	}
	switch {
	case next == Recovering:
		l.conn.Suspend()
		l.startDialing()
	case next == Failed:
		l.conn.Suspend()
	case previous == Connecting && next == Ready:
		l.set.Ready(l.peer, l)
	}
	if previous != Connecting {
		l.wake()
	}
	return true
}

func (l *Link) connected() bool { return l.state == Ready || l.state == Unlinking }

func (l *Link) over() bool { return l.state == Closed || l.state == Failed }

func (l *Link) fail(err error) {
	if !l.over() {
		l.err = err
		l.enter(Failed)
	}
}
