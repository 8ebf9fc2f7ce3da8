package exec

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// sharedState is what one rank keeps in its host's shared memory. It must fit in the room that package shm sets aside.
// The fields before frees are registered with the rank's GPU.
type sharedState struct {
	control gpu.Control
	zeros   [cacheLine - unsafe.Sizeof(gpu.Control{})]byte // from which a task clears device memory
	flags   [tickCounts]struct {
		atomic.Uint64 // a gpu.Flag, which this rank or its kernel writes after each tick
		_             [cacheLine - 8]byte
	}
	replays gpu.ReplayLog

	// This rank's kernels reach these two fields through gpu.Launch.AbortFlag.
	abort   atomic.Uint32 // set by any rank that takes its buffers back, and never cleared
	running gpu.RunningBytes

	// This rank's cleanup passes write these two fields, which list its exported allocations that have been freed.
	frees atomic.Uint64                // the number of IDs ever written
	freed [freedRingSize]atomic.Uint64 // a ring of the latest IDs

	window      gpu.Ref       // written by this rank while windowID is 0
	windowID    atomic.Uint64 // window.ID, or 0 while there is no window to map
	windowUsers atomic.Int32  // the other ranks that map the window, or are about to

	closed atomic.Bool // set by this rank when it closes, after which it announces no more frees
}

const (
	// cacheLine keeps apart what the GPU reads, what it writes, and what other ranks poll.
	cacheLine = 128
	// freedRingSize is how many frees a peer may fall behind. One that falls further releases all of its mappings.
	freedRingSize = 256
)

// SharedStateSize is the room that Config.SharedState must have.
const SharedStateSize = unsafe.Sizeof(sharedState{})

// kernelWords returns the part of the state that is registered with the GPU.
func (s *sharedState) kernelWords() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(s)), unsafe.Offsetof(s.frees))
}

func (s *sharedState) flag(count tickCount) gpu.Flag { return gpu.Flag(s.flags[count].Load()) }

func (s *sharedState) announceFree(id uint64) {
	s.freed[s.frees.Load()%freedRingSize].Store(id)
	s.frees.Add(1)
}

// registerSharedState makes this rank's shared state accessible to the GPU, if that is needed and has not been done.
func (x *Executor) registerSharedState() (err error) {
	x.registerMu.Lock()
	defer x.registerMu.Unlock()
	if x.mustRegister && x.sharedAt == 0 {
		x.sharedAt, err = x.device.Register(x.self.shared.kernelWords())
	}
	return err
}

func (x *Executor) unregisterSharedState() {
	x.registerMu.Lock()
	defer x.registerMu.Unlock()
	if x.sharedAt != 0 {
		x.device.Unregister(x.self.shared.kernelWords())
	}
	x.mustRegister = false // so that a call which races with Close does not register memory that has gone
}

// onGPU returns the address at which kernels see a field of this rank's shared state, which must have been registered.
func (x *Executor) onGPU(field unsafe.Pointer) gpu.Pointer {
	return x.sharedAt + gpu.Pointer(uintptr(field)-uintptr(unsafe.Pointer(x.self.shared)))
}
