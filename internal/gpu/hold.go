package gpu

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// holds are the streams that a communicator's failure has stopped. What was queued behind a failed operation
// would take its destination for a result, so the stream stays where it is until the program has aborted.
//
// Neither holding nor releasing calls the driver, which may be locked by a thread that waits for that very stream.
type holds struct {
	holdMu   sync.Mutex
	aborted  bool     // nothing is held any more
	releases []func() // each lets a stream go on
	latch    *latch   // nil until a call that could not be queued has needed one
}

// OnHold is called whenever a stream is held. The C library sets it when it is loaded.
var OnHold = func() {}

// hold keeps a stream's release until ReleaseStreams, and logs the cause for the first.
func (m *Member) hold(release func()) {
	m.holdMu.Lock()
	holding := !m.aborted && !m.Transactional
	first := holding && len(m.releases) == 0
	if holding {
		m.releases = append(m.releases, release)
	}
	m.holdMu.Unlock()

	if !holding {
		unlessExiting(release)
		return
	}
	OnHold()
	if notice := m.Failure(); first && notice != nil {
		m.Log.Warn("tutti: an operation has failed, so its CUDA stream is held until the communicator is aborted", "rank", m.Rank, "cause", m.Explain(notice))
	}
}

// ReleaseStreams lets the streams of failed operations go on, now and from now on. It reports whether any was held.
func (m *Member) ReleaseStreams() (held bool) {
	m.holdMu.Lock()
	releases := m.releases
	m.aborted, m.releases = true, nil
	m.holdMu.Unlock()
	for _, release := range releases {
		unlessExiting(release)
	}
	return len(releases) > 0
}

// holdUnqueued stops the streams of a call that failed before it had a script there. It allocates nothing on the GPU.
func (m *Member) holdUnqueued(streams []Stream) {
	d := m.device
	l, isNew, err := m.ownLatch()
	if isNew {
		d.beginWaiting()
		m.hold(func() {
			d.openLatch(l)
			d.waiting.Add(-1)
		})
	}
	for i := 0; i < len(streams) && l != nil; i++ {
		err = errors.Join(err, d.driver.Submit(streams[i], []Command{l.await}))
	}
	if err != nil && d.inspect() == nil { // a broken GPU runs nothing anyway
		m.Log.Warn("tutti: cannot hold the CUDA stream of a failed operation", "rank", m.Rank, "reason", err)
	}
}

// ownLatch returns the member's latch, or nil if it holds no streams.
func (m *Member) ownLatch() (l *latch, isNew bool, err error) {
	m.holdMu.Lock()
	defer m.holdMu.Unlock()
	if m.aborted || m.Transactional {
		return nil, false, nil
	}
	if m.latch != nil {
		return m.latch, false, nil
	}
	m.latch, err = m.device.takeLatch()
	return m.latch, err == nil, err
}

// latch is a pinned word for which streams can wait. It only rises, so it can be used again before they have got to it.
type latch struct {
	word  *uint32
	await Command
}

// latchCount is far more than the failed communicators that a process has file descriptors for.
const latchCount = 1 << 14

func (d *Device) takeLatch() (*latch, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	words := wordsOf[uint32](d.latches.Bytes)
	for i := range words {
		if word := &words[i]; !d.latched[word] {
			d.latched[word] = true
			return &latch{word, Command{Verb: Await, Src: d.latches.At + Pointer(4*i), Value: atomic.LoadUint32(word) + 1}}, nil
		}
	}
	return nil, errors.New("too many communicators have failed without being aborted")
}

func (d *Device) openLatch(l *latch) {
	atomic.StoreUint32(l.word, l.await.Value)
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.latched, l.word)
}

// exitTime is far longer than a process takes to end. If it is still there afterwards, all goes on as usual.
const exitTime = 10 * time.Second

var exitBy atomic.Pointer[time.Time]

// ExpectExit says that the process is about to end. Its streams then stay held, since its other threads could
// still save what they computed, and nothing is freed in the background, since the driver may be unloading.
func ExpectExit() { exitBy.Store(new(time.Now().Add(exitTime))) }

// LimitHolds is ExpectExit for an exit that the held streams may be blocking. They go on if the process is still there when it should have ended.
func LimitHolds() {
	ExpectExit()
	for _, d := range opened() {
		for _, m := range d.currentMembers() {
			m.ReleaseStreams()
		}
	}
}

// untilExit is positive while the process is expected to end.
func untilExit() time.Duration {
	if by := exitBy.Load(); by != nil {
		return time.Until(*by)
	}
	return 0
}

func unlessExiting(release func()) {
	if wait := untilExit(); wait > 0 {
		time.AfterFunc(wait, func() { unlessExiting(release) })
		return
	}
	release()
}
