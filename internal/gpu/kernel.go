package gpu

import (
	"fmt"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Family is a group of kernels that are loaded together, from one file of cuda/kernels.
type Family uint8

// The families.
const (
	ReduceFamily Family = iota // the task kernels that reduce, one for each element type and one that quantises
	ScaleFamily                // scaling and conversion of floats
	CopyFamily                 // the task kernel that only copies
	BlocksFamily               // gather and scatter of a list of pieces, for transfers
	Families                   // the number of families
)

func (f Family) String() string { return [Families]string{"reduce", "scale", "copy", "blocks"}[f] }

// Kernels returns the kernels of a family.
func (f Family) Kernels() (kernels []Kernel) {
	if f != ReduceFamily {
		return []Kernel{{Family: f}}
	}
	for t := elem.None + 1; t < elem.Limit; t++ {
		kernels = append(kernels, Kernel{Family: f, Type: t})
	}
	return append(kernels, Kernel{Family: f, Quantizes: true})
}

// Kernel identifies a kernel.
type Kernel struct {
	Family    Family
	Type      elem.Type // the element type of an exact reduction
	Quantizes bool      // it is the one kernel for the quantised reductions of all types
}

// String returns the kernel's symbol in the PTX.
func (k Kernel) String() string {
	switch {
	case k.Quantizes:
		return "quantize"
	case k.Family == ReduceFamily:
		return "reduce_" + k.Type.String()
	}
	return k.Family.String()
}

// Launch is the one argument of a kernel that does not go in lockstep. Its layout must match struct Launch in cuda/kernels/launch.cuh.
type Launch struct {
	// Job points to a description of the work in pinned memory. The host may write it after the launch has been queued.
	Job Pointer
	// AbortFlag points to a word of shared host memory, or is 0. A kernel that finds the word set touches no buffer.
	// A byte for each slot follows it, which is set while the slot's kernel has a job.
	AbortFlag Pointer
	// Event points to the pinned word in which the kernel stores EventValue when it ends.
	Event      Pointer
	_          uint32
	Slot       Slot
	EventValue uint32
	_          uint32
	// Args depends on the family, whose source describes them.
	Args [5]uint64
}

// These constants have the same values in cuda/kernels.
const (
	// Threads is the number of threads in a thread block.
	Threads = 256
	// Slots is the number of slots that a GPU has.
	Slots = 1 << 16
	// Row is the least that a thread block of a task kernel takes of a task, in bytes.
	Row = Threads * 16
	// LinkBlocks is the most thread blocks of a kernel that waits for a link or for the host. They have enough loads in flight
	// to fill NVLink, and take a quarter of an H100, which leaves the rest to the program's own kernels.
	LinkBlocks = 64
)

// jobCacheSize is the device memory of a slot. A kernel's first thread block copies the job there for the others,
// because reads of one cache line of host memory are served in turn, at a microsecond each.
const jobCacheSize = 4 << 10

// GridSize returns how many thread blocks to launch for some work, of which a block takes perBlock at a time.
func (d *Device) GridSize(work, perBlock int) int {
	return min(max((work+perBlock-1)/perBlock, 1), d.MaxBlocks())
}

// MaxBlocks returns how many thread blocks the GPU runs at once.
func (d *Device) MaxBlocks() int { return d.driver.MaxBlocks() }

// MaxTaskBlocks is MaxBlocks for the task kernels, whose threads have twice the registers.
func (d *Device) MaxTaskBlocks() int { return d.MaxBlocks() / 2 }

// Slot indexes the state that a running kernel needs for itself: its job cache, the counters through which its thread
// blocks synchronize, and its byte behind the abort flag. Kernels that could run at the same time must have different slots.
type Slot uint32

// RunningBytes has a byte for each slot. The host sets it when it posts a job, and the kernel clears it when that has ended.
type RunningBytes [Slots / 4]atomic.Uint32

func (r *RunningBytes) set(slot Slot) { r[slot/4].Or(1 << (slot % 4 * 8)) }

// Any reports whether any byte is set.
func (r *RunningBytes) Any() bool {
	for i := range r {
		if r[i].Load() != 0 {
			return true
		}
	}
	return false
}

// The kernels on one of a device's own streams run one at a time, so each of those streams has one fixed slot.
const (
	SharedStreamSlot Slot = iota
	copyStreamSlot
	fixedSlots
)

// queuedSlots ends the slots for calls that are queued. The rest are for calls that graphs have captured, and have no job cache.
const queuedSlots = 1000

// AcquireCapturedSlot returns a slot for a command list that a graph captures.
func (d *Device) AcquireCapturedSlot() (Slot, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if n := len(d.freeCapturedSlots); n > 0 {
		slot := d.freeCapturedSlots[n-1]
		d.freeCapturedSlots = d.freeCapturedSlots[:n-1]
		return slot, nil
	}
	if d.capturedSlots == Slots-queuedSlots {
		return 0, fmt.Errorf("graphs hold %d calls on this GPU, which is the most: destroy some", d.capturedSlots)
	}
	d.capturedSlots++
	return Slot(queuedSlots + d.capturedSlots - 1), nil
}

// reservedSlots are kept for ranks that have nothing queued, because the ranks that hold all the others may be waiting for those.
const reservedSlots = 64

// AcquireSlot returns a slot for a command list on a caller's stream. If none is free it waits, as a launch on a full stream
// would, until one is or until stop returns an error. The function idle reports whether the caller's rank has nothing queued.
func (d *Device) AcquireSlot(idle func() bool, stop func() error) (slot Slot, err error) {
	err = d.WaitUnless(stop, func() bool {
		d.reclaim()
		d.mu.Lock()
		defer d.mu.Unlock()
		n := len(d.freeSlots)
		if n == 0 || n <= reservedSlots && !idle() {
			return false
		}
		slot = d.freeSlots[n-1]
		d.freeSlots = d.freeSlots[:n-1]
		return true
	})
	return slot, err
}

// ReleaseSlot gives back a slot that no command list has taken over.
func (d *Device) ReleaseSlot(slot Slot) {
	if slot < fixedSlots {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if slot < queuedSlots {
		d.freeSlots = append(d.freeSlots, slot)
	} else {
		d.freeCapturedSlots = append(d.freeCapturedSlots, slot)
	}
}
