package gpu

import (
	"sync/atomic"
	"unsafe"
)

// The GPUs of a host can go through the ticks of a collective without their CPUs. Each rank has a flag in every rank's
// window. The flag's lower half counts the ticks that the rank has finished, in all its collectives. Its upper half is the
// signature of the running collective, or 0 between two.
//
// A kernel starts a tick once all the flags in its own window have reached its own. From the second tick on their
// signatures must also be the same, so no rank takes data from a different call. After the tick it raises its flag in all
// windows, and in a word of host memory, from which the CPUs learn how far it is.
//
// A kernel that finds that the communicator has failed raises no more flags, and holds its stream until it is released.

// The start of a window has the layout of struct Header in cuda/kernels/lockstep.cuh.
const (
	// WindowHeaderSize is the room for it.
	WindowHeaderSize = 4 << 10
	// CountersSize is the size of the kernels' own counters at its start, which must be zero before the first kernel.
	CountersSize = 16
	flagsOffset  = 128
	// MaxLockstepRanks is the most ranks whose flags a kernel can watch and raise, beside the host's word.
	MaxLockstepRanks = 31
)

// FlagIn returns the address of a rank's flag in a window.
func FlagIn(window Pointer, rank int) Pointer { return window + flagsOffset + Pointer(8*rank) }

// Flag is the value of a rank's flag.
type Flag uint64

// NewFlag returns the flag of a rank that has finished that many ticks.
func NewFlag(ticks, signature uint32) Flag { return Flag(signature)<<32 | Flag(ticks) }

// Lead returns by how many ticks the flag is past a count. The counts wrap around.
func (f Flag) Lead(ticks uint32) int { return int(int32(uint32(f) - ticks)) }

// Signature returns the signature of the collective that the rank is in, or 0.
func (f Flag) Signature() uint32 { return uint32(f >> 32) }

// Signature returns a collective's signature, which is never 0. It covers the number of collectives on host memory that
// have come before, so that a rank which has made one of those in place of one on the device cannot meet the others later.
func Signature(fingerprint, hostCollectives uint32) uint32 {
	return (fingerprint + 2*hostCollectives) | 1
}

// State is what a lockstep kernel knows of its communicator. It only ever rises.
type State = uint32

// The states.
const (
	Working  State = iota
	Failed         // kernels hold their streams
	Released       // kernels end at once
)

// Control is the host memory that a rank's lockstep kernels read. Its layout must match cuda/kernels/lockstep.cuh.
type Control struct {
	State           atomic.Uint32
	Followed        atomic.Uint32 // the entries of the replay log that the host has read
	HostCollectives atomic.Uint32 // the collectives on host memory that the rank has submitted
	_               uint32
}

// Raise moves the state on, unless it is that far already.
func (c *Control) Raise(to State) {
	for now := c.State.Load(); now < to && !c.State.CompareAndSwap(now, to); {
		now = c.State.Load()
	}
}

// ReplayLogLength is how many replays a GPU can run ahead of the host that follows it.
const ReplayLogLength = 4096

// ReplayLog is the host memory in which lockstep kernels enter their replays, as a ring. An entry has the captured
// collective's number in its upper half, and the rank's count of ticks at its start in the lower. The host zeroes what it has read.
type ReplayLog [ReplayLogLength]atomic.Uint64

// LockstepWords is the room for a template.
const LockstepWords = 192

// Lockstep is the argument of a task kernel that goes in lockstep. Its layout must match cuda/kernels/lockstep.cuh.
type Lockstep struct {
	Window, Control, Log Pointer
	Src, Dst             Pointer
	Stride, SlotSize     uint64
	Rounds, Ticks        uint32
	Ranks, Self          uint32
	Fingerprint          uint32
	HostCollectives      uint32 // as in Control, which a replay reads instead
	Replay               uint32 // the number under which a replay enters the log, or 0 if the kernel is not captured
	OneContext           uint32 // 1 if all the ranks' kernels run in one context, which makes their fences cheaper
	// Template is a job that stands for all ticks. The kernel resolves the words that Varying has made, in each tick.
	Template [LockstepWords]uint64
}

// Variation says how a word of a template changes from round to round.
type Variation uint64

// The variations.
const (
	InSrc     Variation = iota + 1 // an offset in the source, which moves on by the stride
	InDst                          // the same in the destination
	InSlot                         // an address in the first slot of a window, whose two slots take turns
	Remaining                      // a size, which falls by the stride, and is 0 in a tick that has no such round
)

// Varying returns the word of a template for a value in round 0. Its task works on the round that began lag ticks ago.
func Varying(how Variation, lag int, value uint64) uint64 {
	return uint64(how)<<61 | uint64(lag)<<58 | value
}

// SetTemplate writes the template, and reports whether it fits.
func (l *Lockstep) SetTemplate(tasks []Task, flags []Pointer) bool {
	job := make([]uint64, JobHeaderWords, LockstepWords)
	for i := range tasks {
		job = tasks[i].appendTo(job)
	}
	job = finishJob(job, flags, 0)
	return copy(l.Template[:], job) == len(job)
}

// TaskLaunch is the argument of a task kernel. Only one of its parts is set.
type TaskLaunch struct {
	Worker   Launch
	Lockstep Lockstep
}

// Set makes this the argument of a command's kernel, and returns how many of its bytes the kernel reads.
// A launch takes longer with each byte, and most templates use a fraction of their room. NCCL cuts its arguments short too.
func (t *TaskLaunch) Set(c *Command) (size int) {
	t.Worker = c.Launch
	switch {
	case c.Lockstep != nil:
		t.Lockstep = *c.Lockstep
		return int(unsafe.Sizeof(*t)) - 8*(LockstepWords-int(t.Lockstep.Template[0]))
	case c.Kernel.Family == ReduceFamily || c.Kernel.Family == CopyFamily:
		t.Lockstep.Window = 0 // which tells the kernel that it is a worker
		return int(unsafe.Sizeof(t.Worker) + unsafe.Sizeof(t.Lockstep.Window))
	}
	return int(unsafe.Sizeof(t.Worker))
}
