package gpu

import (
	"slices"
	"sync/atomic"
)

// CommandList is a sequence of commands for one stream, together with the memory that they use.
//
// The host and the stream synchronize through words of pinned memory, which takes no call of the driver. The stream
// reports its progress by storing rising event values in one word: see Record and Reached. The host lets the
// stream proceed by raising signals: see WaitFor and Raise.
//
// One goroutine builds a list, which must end with Record or Launch. The list then runs either all at once, by Submit,
// or piece by piece, by SubmitReady. Raise, Reached and Adopt may be called by another goroutine during Submit.
// The list's last user calls Retire.
type CommandList struct {
	device    *Device
	stream    Stream
	slot      Slot
	commands  []Command
	submitted int           // the number of commands that have been submitted or skipped
	recorded  uint32        // the last event value in commands
	pending   atomic.Uint32 // the last event value that has been submitted, or Released if a submit has failed

	// page is pinned memory. It holds the event word, then the signals, and then the jobs.
	page       *Block
	words      []uint32 // the event word and the signals
	nextSignal Signal
	nextJob    int // in bytes from the start of page

	// The list gives these back when it is recycled.
	pinned   []*Block
	bounce   []*Block
	mappings []*Mapping
}

// Signal is a pinned word that the host raises and a stream waits for. It starts at 0.
type Signal int

// Released is the highest value of a signal. It satisfies every wait.
const Released = 1 << 30

const (
	// cacheLine separates the event word, which the GPU writes, from the signals, which it polls.
	cacheLine   = 128
	eventWord   = 0
	firstSignal = Signal(cacheLine / 4)
)

// NewCommandList returns an empty list with room for that many signals and words of jobs.
// It takes over the slot, even if it fails.
func (d *Device) NewCommandList(stream Stream, slot Slot, signals, jobWords int) (*CommandList, error) {
	jobsAt := (cacheLine + 4*signals + cacheLine - 1) &^ (cacheLine - 1)
	l := &CommandList{device: d, stream: stream, slot: slot, nextSignal: firstSignal, nextJob: jobsAt}
	d.reclaim()
	d.cleanup.liveLists.Add(1)
	var err error
	if l.page, err = l.BorrowPinned(jobsAt + 8*jobWords); err != nil {
		l.recycle()
		return nil, err
	}
	l.words = wordsOf[uint32](l.page.Bytes[:jobsAt])
	clear(l.words)
	return l, nil
}

// Stream returns the stream that the list runs on.
func (l *CommandList) Stream() Stream { return l.stream }

// NewSignal returns one of the signals that the list has room for.
func (l *CommandList) NewSignal() Signal {
	l.nextSignal++
	return l.nextSignal - 1
}

// WaitFor adds a command that waits until a signal is at least value.
func (l *CommandList) WaitFor(s Signal, value int) {
	l.commands = append(l.commands, Command{Kind: WaitValue, Src: l.page.At + Pointer(4*s), Value: uint32(value)})
}

// Raise sets a signal.
func (l *CommandList) Raise(s Signal, value int) { atomic.StoreUint32(&l.words[s], uint32(value)) }

// ReleaseAll lets the stream through all of the list's waits.
func (l *CommandList) ReleaseAll() {
	for s := firstSignal; s < l.nextSignal; s++ {
		l.Raise(s, Released)
	}
}

// Record returns an event value that the stream reaches once it has run all the commands added so far.
// It adds a command for that, unless the last command stores an event value already.
func (l *CommandList) Record() uint32 {
	if n := len(l.commands); n > 0 && l.commands[n-1].storesEvent() {
		return l.recorded
	}
	l.recorded++
	l.commands = append(l.commands, Command{Kind: WriteValue, Dst: l.page.At, Value: l.recorded})
	return l.recorded
}

func (c *Command) storesEvent() bool { return c.Kind == WriteValue || c.Kind == LaunchKernel }

// Reached reports whether the stream has reached an event value. It has always reached 0.
func (l *CommandList) Reached(event uint32) bool {
	return atomic.LoadUint32(&l.words[eventWord]) >= event
}

// drained reports whether the stream has run all that has been submitted.
func (l *CommandList) drained() bool { return l.Reached(l.pending.Load()) }

// submitFailed reports whether the driver has refused a command. Nothing then tells when the stream has run the others.
func (l *CommandList) submitFailed() bool { return l.pending.Load() == Released }

// Copy adds a copy. If that continues the previous command in both buffers, the two are merged.
func (l *CommandList) Copy(dst, src Pointer, size int) {
	if n := len(l.commands); n > 0 {
		last := &l.commands[n-1]
		if last.Kind == Memcpy && last.Dst+Pointer(last.Size) == dst && last.Src+Pointer(last.Size) == src {
			last.Size += size
			return
		}
	}
	if size > 0 {
		l.commands = append(l.commands, Command{Kind: Memcpy, Dst: dst, Src: src, Size: size})
	}
}

// Launch adds a kernel with that many thread blocks, and returns the event value that it stores when it ends.
func (l *CommandList) Launch(kernel Kernel, blocks int, launch Launch) uint32 {
	l.recorded++
	launch.Slot = l.slot
	launch.Event, launch.EventValue = l.page.At, l.recorded
	l.commands = append(l.commands, Command{Kind: LaunchKernel, Kernel: kernel, Size: blocks, Launch: launch, Value: l.recorded})
	return l.recorded
}

// NewJob returns pinned memory for a job of that many words, as the GPU and as the host address it.
// The job has no work until the host writes it.
func (l *CommandList) NewJob(words int) (at Pointer, job []uint64) {
	at = l.page.At + Pointer(l.nextJob)
	job = wordsOf[uint64](l.page.Bytes[l.nextJob:][:8*words])
	l.nextJob += 8 * words
	clear(job[:JobHeaderWords])
	return at, job
}

// NewLaunch returns the argument for a reduce or copy kernel, and the memory for that kernel's job.
// It can fail only if the job is too large for the slot's job cache.
func (l *CommandList) NewLaunch(abortFlag Pointer, words int) (launch Launch, job []uint64, err error) {
	launch = Launch{AbortFlag: abortFlag, JobWords: uint32(words)}
	launch.Job, job = l.NewJob(words)
	cache := l.device.jobCaches + Pointer(l.slot)*jobCacheSize
	if 8*words > jobCacheSize {
		larger, err := l.BorrowBounce(8 * words)
		if err != nil {
			return launch, nil, err
		}
		cache = larger.At
	}
	launch.Args[0] = uint64(cache)
	return launch, job, nil
}

// BorrowPinned returns pinned host memory, which the list keeps until its stream has finished with it.
func (l *CommandList) BorrowPinned(size int) (*Block, error) {
	b, err := l.device.pinned.get(size)
	if err == nil {
		l.pinned = append(l.pinned, b)
	}
	return b, err
}

// BorrowBounce is BorrowPinned for a bounce buffer, which is device memory that peers can always map.
func (l *CommandList) BorrowBounce(size int) (*Block, error) {
	b, err := l.device.bounce.get(size)
	if err == nil {
		l.bounce = append(l.bounce, b)
	}
	return b, err
}

// Adopt takes over a reference to a mapping, and releases it when the stream has finished with the list.
func (l *CommandList) Adopt(m *Mapping) { l.mappings = append(l.mappings, m) }

// Submit queues the whole list on its stream. It blocks while the stream is full.
func (l *CommandList) Submit() error { return l.submitUpTo(len(l.commands)) }

func (l *CommandList) submitUpTo(end int) error {
	due := l.commands[l.submitted:end]
	l.submitted = end
	for i := range slices.Backward(due) {
		if due[i].storesEvent() {
			l.pending.Store(due[i].Value)
			break
		}
	}
	err := l.device.driver.Submit(l.stream, due)
	if err != nil {
		l.pending.Store(Released)
	}
	return err
}

// SubmitReady is the host-driven way to run a list, and is called repeatedly. The host evaluates the waits itself,
// and queues only the commands that can run at once, so the list never blocks a shared stream. The host also stores
// an event value itself if the stream has drained, so a rank with no copy or kernel never calls the driver.
func (l *CommandList) SubmitReady() error {
	for l.submitted < len(l.commands) {
		c := &l.commands[l.submitted]
		switch {
		case c.Kind == WaitValue:
			if atomic.LoadUint32(&l.words[(c.Src-l.page.At)/4]) < c.Value {
				return nil
			}
			l.submitted++
		case c.Kind == WriteValue && l.drained():
			atomic.StoreUint32(&l.words[eventWord], c.Value)
			l.submitted++
		default:
			if err := l.submitUpTo(l.nextWait()); err != nil {
				return err
			}
		}
	}
	return nil
}

// nextWait returns the index of the first wait that has not been submitted, or the length of the list.
func (l *CommandList) nextWait() int {
	i := l.submitted
	for i < len(l.commands) && l.commands[i].Kind != WaitValue {
		i++
	}
	return i
}

// Synchronize waits until the stream has run all that has been submitted, which must not include a wait, or until
// the GPU has broken. After a failed submit it returns at once.
func (l *CommandList) Synchronize() error {
	if l.submitFailed() {
		return nil
	}
	return l.device.wait(l.drained)
}

// Retire gives back the list's slot, memory and mappings once its stream has finished with them. It does not wait.
func (l *CommandList) Retire() {
	d := l.device
	switch {
	case l.drained():
		l.recycle()
	case l.submitFailed(): // the stream may use the list's memory at any later time, so that is never reused
		d.cleanup.liveLists.Add(-1)
	default:
		d.mu.Lock()
		d.retiring = append(d.retiring, l)
		d.mu.Unlock()
		d.ScheduleCleanup()
	}
}

func (l *CommandList) recycle() {
	d := l.device
	for _, b := range l.pinned {
		d.pinned.put(b)
	}
	for _, b := range l.bounce {
		d.bounce.put(b)
	}
	for _, m := range l.mappings {
		m.Release()
	}
	d.ReleaseSlot(l.slot)
	d.cleanup.liveLists.Add(-1)
}

// reclaim recycles the retired lists that their streams have finished, and reports whether any others are left.
func (d *Device) reclaim() (more bool) {
	var drained []*CommandList
	d.mu.Lock()
	d.retiring = slices.DeleteFunc(d.retiring, func(l *CommandList) bool {
		if !l.drained() {
			return false
		}
		drained = append(drained, l)
		return true
	})
	more = len(d.retiring) > 0
	d.mu.Unlock()
	for _, l := range drained {
		l.recycle()
	}
	return more
}
