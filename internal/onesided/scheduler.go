package onesided

// scheduler shares a link among the flows that have something to send, or to read. Each gets one chunk in its turn, round
// robin. Every other turn goes to a flow that has had none, so that a small transfer waits neither for large ones nor
// for their number.
//
// A flow leaves as soon as it has nothing more to do here. A turn that moved nothing would look like an idle link to
// the progress thread, which would go to sleep with work still waiting.
type scheduler struct {
	queues [2]flowList // the flows that have had no turn, and the rest
	due    int         // the queue that has the next turn
}

func (s *scheduler) add(f *flow) { s.queues[0].add(&f.inScheduler) }

// unschedule takes a flow out of whichever scheduler it is in.
func (f *flow) unschedule() { f.inScheduler.remove() }

// serve gives the next flow a turn, and reports whether the flow took it, which it may lack the room to do. The turn
// also says whether the flow wants another. One that does not must have been unscheduled, or added again.
func (s *scheduler) serve(turn func(*flow) (taken, again bool)) bool {
	if s.queues[s.due].first == nil {
		s.due = 1 - s.due
	}
	next := s.queues[s.due].first
	if next == nil {
		return false
	}
	taken, again := turn(next.flow)
	if taken {
		s.due = 1 - s.due
	}
	if taken && again {
		s.queues[1].add(next)
	}
	return taken
}
