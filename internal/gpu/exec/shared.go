package exec

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// sharedState is what one rank keeps in its host's shared memory. It must fit in the room that package shm sets aside.
type sharedState struct {
	// This rank's kernels reach these two fields through gpu.Launch.AbortFlag.
	abort   atomic.Uint32            // set by any rank that takes its buffers back, and never cleared
	running [gpu.Slots]atomic.Uint32 // set by the kernel in each slot while it runs

	// This rank's cleanup passes write these two fields, which list its exported allocations that have been freed.
	frees atomic.Uint64                // the number of IDs ever written
	freed [freedRingSize]atomic.Uint64 // a ring of the latest IDs

	closed atomic.Bool // set by this rank when it closes, after which it announces no more frees
}

// freedRingSize is how many frees a peer may fall behind. One that falls further releases all of its mappings.
const freedRingSize = 256

// kernelWords returns the part of the state that is registered with the GPU.
func (s *sharedState) kernelWords() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(s)), unsafe.Offsetof(s.frees))
}

func (s *sharedState) hasRunningKernel() bool {
	for i := range s.running {
		if s.running[i].Load() != 0 {
			return true
		}
	}
	return false
}

func (s *sharedState) announceFree(id uint64) {
	s.freed[s.frees.Load()%freedRingSize].Store(id)
	s.frees.Add(1)
}
