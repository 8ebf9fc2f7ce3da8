package progress

import "time"

// Policy is the wait policy of a [Thread]: after a pass that finds no work it spins, then yields its CPU, then sleeps.
type Policy struct {
	// Spins is the number of idle passes before the first yield. It is 0 where ranks are oversubscribed.
	Spins int

	// A wait yields for MinYield before it sleeps, and for up to MaxYield after sleeps that proved short. Where waking
	// takes longer than MinYield, as on a busy hypervisor, two ranks would otherwise each fall asleep while the other
	// wakes, in every call.
	MinYield, MaxYield time.Duration

	// PeerInProcess says that another rank is a goroutine of this process, and may need this thread.
	PeerInProcess bool

	// Preferred is nil unless the rank has one CPU to keep to.
	Preferred *PreferredCPU
}

// yieldsPerClockRead is how many yields pass between two readings of the clock. A wait that ends sooner reads it never.
const yieldsPerClockRead = 8

// yieldsForDevice is how many yields of a wait for a GPU leave out Go's scheduler, which takes some 30 µs. A call of the
// scheduler wakes another thread, and on a virtual machine that takes as long as a small kernel does.
const yieldsForDevice = 64

// PollDevice says whether the work is waiting for a GPU. Only the progress thread may call it.
func (t *Thread) PollDevice(polls bool) { t.pollsDevice = polls }

// BriefWait is the number of idle passes for which a fast path may Pause, before it leaves the wait to Drive.
// It is as long as a wait can be without reading the clock.
func (t *Thread) BriefWait() int { return t.policy.Spins + yieldsPerClockRead }

// Pause lets a moment pass, after that many idle passes in a row. Only the progress thread may call it.
func (t *Thread) Pause(idlePasses int) {
	policy := &t.policy
	spinning := idlePasses <= policy.Spins
	switch {
	case spinning:
		t.system.Relax()
	case idlePasses == policy.Spins+1 && policy.Spins > 0:
		t.placement.yieldOrLeave(t.system)
	case idlePasses == 1 && policy.Preferred != nil:
		t.placement.returnToPreferred(t.system)
		t.system.Yield()
	default:
		t.system.Yield()
	}
	if t.pollsDevice && policy.Spins > 0 && idlePasses <= policy.Spins+yieldsForDevice {
		return
	}
	if t.yieldsToGo && idlePasses == 1 || !spinning && (t.yieldsToGo || policy.PeerInProcess) {
		t.system.Gosched()
	}
}

// adaptYieldTime sets how long the next wait yields, after a wait of that length which ended in a sleep.
func (t *Thread) adaptYieldTime(waited time.Duration) {
	t.yieldTime = t.policy.MinYield
	if waited < 2*t.policy.MaxYield {
		t.yieldTime = max(t.yieldTime, min(2*waited, t.policy.MaxYield))
	}
}
