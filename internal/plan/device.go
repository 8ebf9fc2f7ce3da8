package plan

// A device plan is a plan for buffers in device memory. It has the same steps as any other, with three differences.
//
// Its memory is different. The slots lie in each rank's window, which is device memory that the other GPUs of the host
// map. The scratch space lies in the rank's ring, which is pinned host memory, and every Send and Recv uses that.
//
// A GPU runs all the copies and reductions of a tick at once. Those steps are the tick's tasks, and none of them
// touches what another writes. The steps before them are Recvs and Waits, and those after them are Sends.
//
// The ranks of a host go in lockstep: a rank starts the tasks of a tick only when all the others have finished those of the
// tick before, even if that belongs to an earlier plan. So a device plan has no Claim, Publish or Await.

// The memory that a device plan may count on.
const (
	WindowSlots    = 2        // a slot is written in one tick and read in the next, so rounds take two in turn
	WindowSlotSize = 24 << 20 // enough that the barrier between two ticks is a twentieth of a tick on NVLink
	RingSize       = 32 << 20 // for all the rounds in progress
)

// Tasks returns the copies and reductions of a device plan, in the order of their lags.
func (p *Plan) Tasks() []Step { return p.Steps[p.FirstTask:p.EndTask] }

// Ticks returns the number of ticks that a plan takes.
func (p *Plan) Ticks() int { return p.Rounds + p.Depth - 1 }

// SizeAt returns the number of bytes that a step handles in a tick.
func (p *Plan) SizeAt(s *Step, tick int) int {
	if round := tick - s.Lag; round >= 0 && round < p.Rounds {
		return p.Size(s, round)
	}
	return 0
}

// Outputs yields the places that get the result of a task. A Residual is not among them.
func (s *Step) Outputs(yield func(Place) bool) {
	if !yield(s.To) || s.AlsoTo.Space != Nowhere && !yield(s.AlsoTo) {
		return
	}
	for _, place := range s.MoreTo {
		if !yield(place) {
			return
		}
	}
}

// Sources yields the places that a task reads, apart from a Residual.
func (s *Step) Sources(yield func(Place) bool) {
	if s.Action == Copy {
		yield(s.From)
		return
	}
	for i := range s.Inputs {
		if !yield(s.Inputs[i].Place) {
			return
		}
	}
}
