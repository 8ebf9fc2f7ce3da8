package engine

import "context"

// The driver learns in two ways that a request's context has ended. It polls the contexts of the newest
// requests in each review, which allocates nothing. It watches all others, so that their end wakes it.

// mostPolled bounds a review at a few microseconds. It is more than the calls
// that a program is likely to make at once, so that Do need not allocate a watch.
const mostPolled = 256

// contextWatch wakes the driver when a context ends. Requests that share a context share its watch.
type contextWatch struct {
	done     <-chan struct{}
	requests int
	stop     func() bool
}

// watchContexts watches the contexts of the oldest requests, until at most that many are left to poll.
func (e *Engine) watchContexts(left int) {
	for e.requests.polled > left {
		r := e.requests.markWatched()
		if r.ctx.Done() != nil {
			r.watch = e.watchFor(r.ctx)
			r.watch.requests++
		}
	}
}

func (e *Engine) watchFor(ctx context.Context) *contextWatch {
	if w := e.watches[ctx.Done()]; w != nil {
		return w
	}
	w := &contextWatch{done: ctx.Done()}
	w.stop = context.AfterFunc(ctx, func() {
		e.post(letter{run: func() { e.contextEnded = e.contextEnded || w.requests > 0 }})
	})
	e.watches[w.done] = w
	return w
}

func (e *Engine) unwatch(r *Request) {
	w := r.watch
	r.watch = nil
	w.requests--
	if w.requests == 0 {
		w.stop()
		delete(e.watches, w.done)
	}
}

// firstToPoll returns the request from which on a review must poll contexts. After a watched context has ended, that is all of them.
func (e *Engine) firstToPoll() *Request {
	if e.contextEnded {
		e.contextEnded = false
		return e.requests.first
	}
	return e.requests.unwatched
}
