package exec

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// peer is a rank on this host, possibly the executor's own.
type peer struct {
	gpu.PeerInfo
	hasGPU bool         // the rank has a GPU whose memory it can export
	shared *sharedState // nil if the executor's rank is alone on its host

	// Executor.mu guards these fields.
	mappings  map[uint64]*gpu.Mapping // the peer's allocations that are mapped, by ID; each has one reference
	freesSeen uint64                  // the entries of shared.freed that have been read
}

// ProbePeerAccess tests whether this rank can map the memory of the others on its host.
// Of the other processes on one GPU, it tests only the first.
func (x *Executor) ProbePeerAccess() error {
	tested := make(map[[16]byte]bool)
	for i, p := range x.peers {
		if p == x.self || !p.hasGPU || !x.self.hasGPU {
			continue
		}
		x.needsAbortFlag = true
		if x.needsIPC(p) && tested[p.GPU] {
			continue
		}
		mapping, err := x.mapPeer(p, &p.Sample)
		if err != nil {
			return fmt.Errorf("cannot map the memory of rank %d: %w", x.config.Host[i], err)
		}
		mapping.Release()
		if x.needsIPC(p) {
			tested[p.GPU] = true
		}
	}
	if !x.needsAbortFlag {
		return nil
	}
	// A thread that waits for a held stream may have locked the driver, and that must not block a repair.
	// So a communicator that is made while a stream waits leaves the registration to its first operation.
	return x.device.TryRegister(x.registerAbortFlag)
}

// EnablePeerAccess turns the direct paths on. Call it only if ProbePeerAccess has succeeded on every rank.
func (x *Executor) EnablePeerAccess() {
	x.peerAccess = x.self.hasGPU
	if len(x.peers) < x.config.Size || slices.ContainsFunc(x.peers, func(p *peer) bool { return !p.hasGPU }) {
		return
	}
	for rank := range x.peers {
		if x.launcherOf(rank) == rank {
			x.launchers = append(x.launchers, rank)
		}
	}
}

// launcherOf returns the rank that launches the kernel for a rank's GPU in a direct collective.
// All ranks are then on one host, so a rank is its own index in peers.
func (x *Executor) launcherOf(rank int) int {
	return slices.IndexFunc(x.peers, func(p *peer) bool { return p.GPU == x.peers[rank].GPU })
}

func (x *Executor) isLauncher() bool {
	return x.launchers != nil && x.launcherOf(x.config.Rank) == x.config.Rank
}

// directPeer returns a rank's entry if messages to and from it are direct, and nil if they are staged.
func (x *Executor) directPeer(rank int) *peer {
	i, local := slices.BinarySearch(x.config.Host, rank)
	if local && (rank == x.config.Rank || x.peerAccess && x.peers[i].hasGPU) {
		return x.peers[i]
	}
	return nil
}

// needsIPC reports whether a peer is in another process.
func (x *Executor) needsIPC(p *peer) bool { return p.Process != x.self.Process }

// mapPeer returns the mapping of a peer's allocation, which the caller must release.
// The executor keeps a reference of its own, so that the next operation on that allocation finds it mapped.
func (x *Executor) mapPeer(p *peer, ref *gpu.Ref) (*gpu.Mapping, error) {
	if !x.needsIPC(p) {
		return x.device.Map(&p.Identity, ref)
	}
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
	return more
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
