package engine

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// requests keeps the requests in progress. It ends each when its last operation finishes, and records every operation.
type requests struct {
	thread *progress.Thread

	list     requestList
	contexts contextWatches
	programs int // unfinished operations that have a program
	recorder recorder.Recorder
}

func (rs *requests) idle() bool { return rs.list.count == 0 }

// add enters a request, none of whose operations has finished.
func (rs *requests) add(r *Request) {
	r.left = len(r.operations)
	for i := range r.operations {
		op := &r.operations[i]
		op.request = r
		if op.Program != nil {
			rs.programs++
		}
	}
	rs.list.add(r)
}

// finish records an operation that has succeeded. If that ends its request, op is its caller's again at once.
func (rs *requests) finish(op *pendingOp) {
	if op.Program != nil {
		op.Program = nil
		rs.programs--
	}
	var record operation.Record
	op.FillRecord(&record, op.seq)
	rs.recorder.End(&record, op.Peer, op.Bytes, op.began)
	op.done = true
	op.Out, op.In = nil, nil // a queue may still point to op, and must keep no buffer alive
	r := op.request
	r.left--
	if r.left == 0 {
		rs.retire(r)
	}
}

// retire ends a request, with the outcome that it has.
func (rs *requests) retire(r *Request) {
	rs.list.remove(r)
	if r.watch != nil {
		rs.contexts.unwatch(r)
	}
	if r.wakesCaller() {
		rs.thread.WokeGoroutine()
	}
	r.end()
}

// unfinished yields every operation that has not finished, oldest request first.
func (rs *requests) unfinished(yield func(*pendingOp) bool) {
	for r := rs.list.first; r != nil; r = r.newer {
		for i := range r.operations {
			if op := &r.operations[i]; !op.done && !yield(op) {
				return
			}
		}
	}
}

// onlyUnmatchedReceives reports whether each unfinished operation is a receive that no message has matched.
func (rs *requests) onlyUnmatchedReceives() bool {
	for op := range rs.unfinished {
		if op.Kind != operation.Recv || op.matched {
			return false
		}
	}
	return true
}

// timeMessages gives a beginning to the messages that are not being timed. It visits each request only once.
func (rs *requests) timeMessages(began recorder.Timestamp) {
	for r := rs.list.untimed; r != nil; r = r.newer {
		for i := range r.operations {
			if op := &r.operations[i]; op.Kind.PointToPoint() && op.began == 0 {
				op.began = began
			}
		}
	}
	rs.list.untimed = nil
}

// requestList is the requests in progress, oldest first. There may be any number of them, so no work that the
// progress thread repeats may visit them all. Two cursors mark where the requests begin that still need a visit.
type requestList struct {
	first, last *Request
	count       int

	unwatched *Request // from this one on, the end of a context does not wake the progress thread
	polled    int      // how many those are
	untimed   *Request // from this one on, the requests have come since the last sleep
}

func (l *requestList) add(r *Request) {
	r.older = l.last
	if l.last == nil {
		l.first = r
	} else {
		l.last.newer = r
	}
	l.last = r
	if l.unwatched == nil {
		l.unwatched = r
	}
	if l.untimed == nil {
		l.untimed = r
	}
	l.count++
	l.polled++
}

func (l *requestList) remove(r *Request) {
	if l.unwatched == r {
		l.unwatched = r.newer
	}
	if l.untimed == r {
		l.untimed = r.newer
	}
	if r.older == nil {
		l.first = r.newer
	} else {
		r.older.newer = r.newer
	}
	if r.newer == nil {
		l.last = r.older
	} else {
		r.newer.older = r.older
	}
	if !r.watched {
		l.polled--
	}
	l.count--
	r.older, r.newer = nil, nil
	r.watched = false
}

// markWatched moves the cursor past the oldest request that was not watched, and returns that request.
func (l *requestList) markWatched() *Request {
	r := l.unwatched
	r.watched = true
	l.unwatched = r.newer
	l.polled--
	return r
}
