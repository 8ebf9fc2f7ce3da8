package engine

// backlog is the requests in progress, oldest first. There may be any number of them, so no work that
// the driver repeats may visit them all. Two cursors mark where the requests begin that still need a visit.
type backlog struct {
	first, last *Request
	count       int

	unwatched *Request // from this one on, the end of a context does not wake the driver
	polled    int      // how many those are
	untimed   *Request // from this one on, the requests have come since the last sleep
}

func (b *backlog) add(r *Request) {
	r.older = b.last
	if b.last == nil {
		b.first = r
	} else {
		b.last.newer = r
	}
	b.last = r
	if b.unwatched == nil {
		b.unwatched = r
	}
	if b.untimed == nil {
		b.untimed = r
	}
	b.count++
	b.polled++
}

func (b *backlog) remove(r *Request) {
	if b.unwatched == r {
		b.unwatched = r.newer
	}
	if b.untimed == r {
		b.untimed = r.newer
	}
	if r.older == nil {
		b.first = r.newer
	} else {
		r.older.newer = r.newer
	}
	if r.newer == nil {
		b.last = r.older
	} else {
		r.newer.older = r.older
	}
	if !r.watched {
		b.polled--
	}
	b.count--
	r.older, r.newer, r.watched = nil, nil, false
}

// markWatched moves the cursor past the oldest request that was not watched, and returns that request.
func (b *backlog) markWatched() *Request {
	r := b.unwatched
	r.watched, b.unwatched = true, r.newer
	b.polled--
	return r
}
