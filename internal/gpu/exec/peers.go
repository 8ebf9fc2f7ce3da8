package exec

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// peer is a rank on this host, possibly the executor's own.
type peer struct {
	gpu.PeerInfo // zero if the rank has no GPU
	rank         int
	shared       *sharedState // nil if the executor's rank is alone on its host

	// Executor.mu guards these fields.
	mappings  map[uint64]*gpu.Mapping // the peer's allocations that are mapped, by ID; each has one reference
	freesSeen uint64                  // the entries of shared.freed that have been read
	window    *gpu.Window             // nil unless it is mapped
	windowID  uint64                  // of the window's allocation
}

// export returns the reference through which a rank on the same GPU reaches a buffer.
// It reports false if that rank is in another process, and CUDA IPC cannot export the buffer.
func (x *Executor) export(buffer memory.View, toOtherProcess bool) (ref gpu.Ref, ok bool) {
	at := gpu.AddressOf(buffer)
	if buffer.Length == 0 || !toOtherProcess {
		return gpu.Ref{Address: at, Base: at}, true
	}
	allocation, err := x.device.Locate(buffer)
	if err == nil {
		ref, err = x.device.Export(allocation, at)
	}
	return ref, err == nil
}

// resolve returns this process's address for a buffer of a rank on the same GPU, and keeps it mapped for a worker.
func (x *Executor) resolve(owner *peer, ref *gpu.Ref, w *gpu.Worker) (gpu.Pointer, error) {
	if !x.needsIPC(owner) || ref.ID == 0 { // the buffer is in this process, or is empty
		return ref.Address, nil
	}
	mapping, err := x.mapPeer(owner, ref)
	if err != nil {
		return 0, mappingError(owner, err)
	}
	w.Adopt(mapping)
	return mapping.Address(ref), nil
}

func mappingError(owner *peer, err error) error {
	return fmt.Errorf("cannot map the memory of rank %d (TUTTI_CUDA_IPC=off does without): %w", owner.rank, err)
}

// mapPeer returns the mapping of a peer's allocation, which the caller must release.
// The executor keeps a reference of its own, so that the next operation on that allocation finds it mapped.
func (x *Executor) mapPeer(p *peer, ref *gpu.Ref) (*gpu.Mapping, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	mapping := p.mappings[ref.ID]
	if mapping == nil {
		var err error
		if mapping, err = x.device.Map(&p.Identity, ref); err != nil {
			return nil, err
		}
		p.mappings[ref.ID] = mapping
		x.device.ScheduleCleanup()
	}
	mapping.Retain()
	return mapping, nil
}

// SweepMappings implements gpu.Client. A mapping keeps a freed allocation's memory in use, so each rank
// announces its frees in shared memory, and releases its mappings of those that its peers have announced.
func (x *Executor) SweepMappings(freed []uint64) (more bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed || x.self.shared == nil {
		return false
	}
	for _, id := range freed {
		x.self.shared.announceFree(id)
	}
	for _, p := range x.peers {
		first, end := p.freesSeen, p.shared.frees.Load()
		for ; p.freesSeen < end; p.freesSeen++ {
			p.releaseMapping(p.shared.freed[p.freesSeen%freedRingSize].Load())
		}
		overrun := p.shared.frees.Load()-first >= freedRingSize
		if overrun || p.shared.closed.Load() || x.config.Failure() != nil { // some frees were missed, or will be
			p.releaseMappings()
		}
		more = more || len(p.mappings) > 0
	}
	return !x.finishSuspension() || more
}

// ReleaseMappings implements gpu.Client. An operation that needs a peer's memory afterwards maps it again.
func (x *Executor) ReleaseMappings() {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, p := range x.peers {
		p.releaseMappings()
	}
}

func (p *peer) releaseMapping(id uint64) {
	if mapping := p.mappings[id]; mapping != nil {
		delete(p.mappings, id)
		mapping.Release()
	}
}

func (p *peer) releaseMappings() {
	for id := range p.mappings {
		p.releaseMapping(id)
	}
}
