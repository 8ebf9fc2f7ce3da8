package onesided

// turns is the flows that have something to do. Each gets a portion in turn, and every other portion
// goes to one that has had none, so that a small transfer waits for neither large ones nor their number.
//
// A flow leaves as soon as it has nothing more to do here. A turn that moved nothing would
// look like an idle link to the driver, which would go to sleep with work still waiting.
type turns struct {
	queues [2]chain // the new, and the rest
	due    int
}

func (t *turns) join(f *flow) { t.queues[0].add(&f.inTurns) }

// leaveTurns takes a flow out of whichever turns it is in.
func (f *flow) leaveTurns() { f.inTurns.remove() }

// serve gives the next flow a turn, and reports whether that was taken. The turn says so, and
// whether the flow wants another. A flow that wants no other must have left, or joined anew.
func (t *turns) serve(turn func(*flow) (taken, again bool)) bool {
	if t.queues[t.due].first == nil {
		t.due = 1 - t.due
	}
	next := t.queues[t.due].first
	if next == nil {
		return false
	}
	taken, again := turn(next.flow)
	if taken {
		t.due = 1 - t.due
	}
	if taken && again {
		t.queues[1].add(next)
	}
	return taken
}
