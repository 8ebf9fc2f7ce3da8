package engine

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/progress"
)

// The progress thread learns in two ways that a request's context has ended. It polls the contexts of the newest
// requests in each review, which allocates nothing. It watches all the others, so that their end wakes it.

// maxPolled bounds a review at a few microseconds. It is more than the calls that a program
// is likely to make at once, so that a blocking call need not allocate a watch.
const maxPolled = 256

// contextWatches has a watch for each context that is being watched.
type contextWatches struct {
	byDone map[<-chan struct{}]*contextWatch
	ended  bool // one of them has ended since the last review
}

// contextWatch wakes the progress thread when a context ends. Requests that share a context share its watch.
type contextWatch struct {
	done     <-chan struct{}
	requests int
	stop     func() bool
}

// watch has the end of a request's context post a command to a thread.
func (c *contextWatches) watch(r *Request, thread *progress.Thread) {
	done := r.ctx.Done()
	if done == nil {
		return
	}
	w := c.byDone[done]
	if w == nil {
		w = &contextWatch{done: done}
		w.stop = context.AfterFunc(r.ctx, func() {
			thread.Post(progress.Func(func() { c.ended = c.ended || w.requests > 0 }))
		})
		if c.byDone == nil {
			c.byDone = make(map[<-chan struct{}]*contextWatch)
		}
		c.byDone[done] = w
	}
	w.requests++
	r.watch = w
}

func (c *contextWatches) unwatch(r *Request) {
	w := r.watch
	r.watch = nil
	w.requests--
	if w.requests == 0 {
		w.stop()
		delete(c.byDone, w.done)
	}
}

// watchAllBut watches the contexts of the oldest requests, until at most that many are left to poll.
func (rs *requests) watchAllBut(polled int) {
	for rs.list.polled > polled {
		rs.contexts.watch(rs.list.markWatched(), rs.thread)
	}
}

// firstToPoll returns the request from which on a review must poll contexts. After a watched context has ended, that is the oldest.
func (rs *requests) firstToPoll() *Request {
	if rs.contexts.ended {
		rs.contexts.ended = false
		return rs.list.first
	}
	return rs.list.unwatched
}
