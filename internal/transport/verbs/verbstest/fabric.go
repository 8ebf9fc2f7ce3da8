package verbstest

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// maxReports bounds the violations and the notes that a fabric keeps, since one mistake may repeat in every request.
const maxReports = 20

// Fabric is a network of made-up hosts. Its methods, and those of its hosts and adapters, are safe for concurrent use.
type Fabric struct {
	t       testing.TB
	stopped chan struct{} // closed at cleanup
	busy    atomic.Bool   // set while the fabric's goroutine has work

	// dma is held while data moves, which happens without mu. It is always taken with mu held,
	// so whoever holds both knows that no copy is under way.
	dma sync.Mutex

	mu       sync.Mutex
	wake     sync.Cond    // signals that runnable has grown, or that closed is set
	runnable []*queuePair // queue pairs that await their turn
	closed   bool

	hosts    []*Host
	adapters []*Adapter // an InfiniBand adapter's LID is its index plus one
	lastKey  uint32

	isolated  bool
	partition int // the only index of a partition key that carries traffic, or -1 if all do
	delay     time.Duration
	ackLimit  time.Duration // how long a destruction waits for acknowledgements

	byClass, byLevel map[int]int64
	violations       []string
	notes            []string // why requests failed, for the log of a failed test
}

// NewFabric returns a fabric without hosts. At cleanup it stops moving data, and fails the test for each violation.
func NewFabric(t testing.TB) *Fabric {
	f := &Fabric{
		t: t, stopped: make(chan struct{}), partition: -1, ackLimit: 5 * time.Second,
		byClass: map[int]int64{}, byLevel: map[int]int64{},
	}
	f.wake.L = &f.mu
	var running sync.WaitGroup
	running.Go(f.run)
	t.Cleanup(func() {
		f.locked(func() {
			f.closed = true
			f.wake.Signal()
		})
		close(f.stopped)
		running.Wait()
		f.locked(f.report)
	})
	return f
}

func (f *Fabric) report() {
	for _, violation := range f.violations {
		f.t.Errorf("verbs violation: %s", violation)
	}
	if f.t.Failed() {
		for _, note := range f.notes {
			f.t.Logf("verbs fabric: %s", note)
		}
	}
}

// locked runs a function with the mutex held. The caller must not hold it.
func (f *Fabric) locked(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

// unlocked releases the mutex while a function runs.
func (f *Fabric) unlocked(do func()) {
	f.mu.Unlock()
	defer f.mu.Lock()
	do()
}

// quiesced waits for the copy that is under way, and runs a function before the next one can begin.
func (f *Fabric) quiesced(do func()) {
	f.dma.Lock()
	defer f.dma.Unlock()
	do()
}

// load reads a field that the fabric's mutex guards. The caller must not hold the mutex.
func load[T any](f *Fabric, field *T) T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return *field
}

func (f *Fabric) violate(format string, args ...any) {
	f.violations = appendReport(f.violations, fmt.Sprintf(format, args...))
}

func (f *Fabric) note(format string, args ...any) {
	f.notes = appendReport(f.notes, fmt.Sprintf(format, args...))
}

func appendReport(reports []string, report string) []string {
	if len(reports) == maxReports || slices.Contains(reports, report) {
		return reports
	}
	return append(reports, report)
}

// TakeViolations returns the violations so far, and forgets them. It is for tests that expect some.
func (f *Fabric) TakeViolations() (violations []string) {
	f.locked(func() { violations, f.violations = f.violations, nil })
	return violations
}

// IsolateRails lets an adapter reach only those on the same rail. Between rails, the move to RTR fails on RoCE,
// and packets vanish on InfiniBand.
func (f *Fabric) IsolateRails() { f.locked(func() { f.isolated = true }) }

// Partition lets only the partition key at this index, which is below 8, carry InfiniBand traffic.
// It does not affect RoCE ports, which have the default key and no other.
func (f *Fabric) Partition(index int) { f.locked(func() { f.partition = index }) }

// SetDelay sets the time from the post of a request to the start of its execution. The delays of requests overlap.
// Loopback has no delay.
func (f *Fabric) SetDelay(delay time.Duration) { f.locked(func() { f.delay = delay }) }

// BytesByTrafficClass returns the payload that has crossed the network, by the traffic class of the end that it left.
// A path without a GRH has class 0.
func (f *Fabric) BytesByTrafficClass() (bytes map[int]int64) {
	f.locked(func() { bytes = maps.Clone(f.byClass) })
	return bytes
}

// BytesByServiceLevel returns the payload that has crossed the network, by the service level of the end that it left.
func (f *Fabric) BytesByServiceLevel() (bytes map[int]int64) {
	f.locked(func() { bytes = maps.Clone(f.byLevel) })
	return bytes
}
