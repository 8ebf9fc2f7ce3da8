package gpu

import (
	"math"
	"slices"
	"sync/atomic"
)

// CommandList is a sequence of commands for one stream, together with the memory that they use.
//
// The stream reports its progress by storing rising event values in a word of pinned memory, which the host reads without
// a call of the driver. One goroutine builds a list and submits it, and the list's last user calls Retire.
type CommandList struct {
	device   *Device
	stream   Stream
	slot     Slot
	commands []Command     // those that have not been submitted
	recorded uint32        // the last event value that has been added
	pending  atomic.Uint32 // the last event value that has been submitted, or never if a submit has failed

	// page is pinned memory. It holds the event word, and then the jobs.
	page    *Block
	event   *atomic.Uint32
	nextJob int // in bytes from the start of page

	// The list gives these back when it is recycled.
	cache    *Block
	mappings []*Mapping
}

const (
	// cacheLine separates the event word, which the GPU writes, from what it reads.
	cacheLine = 128
	// never is an event value that no stream reaches.
	never = math.MaxUint32
)

// NewCommandList returns an empty list with room for that many words of jobs. It takes over the slot, even if it fails.
func (d *Device) NewCommandList(stream Stream, slot Slot, jobWords int) (*CommandList, error) {
	l := &CommandList{device: d, stream: stream, slot: slot, nextJob: cacheLine}
	d.reclaim()
	d.cleanup.liveLists.Add(1)
	var err error
	if l.page, err = d.pinned.get(cacheLine + 8*jobWords); err != nil {
		l.recycle()
		return nil, err
	}
	l.event = &wordsOf[atomic.Uint32](l.page.Bytes)[0]
	l.event.Store(0)
	return l, nil
}

// Record adds a command that stores the next event value.
func (l *CommandList) Record() {
	l.recorded++
	l.commands = append(l.commands, Command{Kind: WriteValue, Dst: l.page.At, Value: l.recorded})
}

// drained reports whether the stream has stored every event value that has been submitted.
func (l *CommandList) drained() bool { return l.event.Load() >= l.pending.Load() }

// submitFailed reports whether the driver has refused a command. Nothing then tells when the stream has run the others.
func (l *CommandList) submitFailed() bool { return l.pending.Load() == never }

// Copy adds a copy.
func (l *CommandList) Copy(dst, src Pointer, size int) {
	l.commands = append(l.commands, Command{Kind: Memcpy, Dst: dst, Src: src, Size: size})
}

// Launch adds a kernel with that many thread blocks, which stores the next event value when it ends.
func (l *CommandList) Launch(kernel Kernel, blocks int, launch Launch) {
	l.recorded++
	launch.Slot = l.slot
	launch.Event, launch.EventValue = l.page.At, l.recorded
	l.commands = append(l.commands, Command{Kind: LaunchKernel, Kernel: kernel, Size: blocks, Launch: launch})
}

// NewJob returns that many words of pinned memory, as the GPU and as the host address them. Their contents are not set.
func (l *CommandList) NewJob(words int) (at Pointer, job []uint64) {
	at = l.page.At + Pointer(l.nextJob)
	job = wordsOf[uint64](l.page.Bytes[l.nextJob:][:8*words])
	l.nextJob += 8 * words
	return at, job
}

// newWords is NewJob for words that start at zero, and whose halves the host and the GPU share.
func (l *CommandList) newWords(words int) (at Pointer, halves []atomic.Uint32) {
	bytes := l.page.Bytes[l.nextJob:][:8*words]
	at, job := l.NewJob(words)
	clear(job)
	return at, wordsOf[atomic.Uint32](bytes)
}

// jobCache returns device memory for a job of that many words. That is the slot's own, if it has any and that is enough.
func (l *CommandList) jobCache(words int) (Pointer, error) {
	if l.slot < queuedSlots && 8*words <= jobCacheSize {
		return l.device.sample + sampleSize + Pointer(l.slot)*jobCacheSize, nil
	}
	var err error
	if l.cache, err = l.device.caches.get(8 * words); err != nil {
		return 0, err
	}
	return l.cache.At, nil
}

// Adopt takes over a reference to a mapping, and releases it when the stream has finished with the list.
func (l *CommandList) Adopt(m *Mapping) { l.mappings = append(l.mappings, m) }

// Submit queues the commands that have been added since the last call. It blocks while the stream is full.
func (l *CommandList) Submit() error {
	l.pending.Store(l.recorded)
	err := l.device.driver.Submit(l.stream, l.commands)
	if err != nil {
		l.pending.Store(never)
	}
	l.commands = nil
	return err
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
	if l.page != nil {
		d.pinned.put(l.page)
	}
	if l.cache != nil {
		d.caches.put(l.cache)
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
