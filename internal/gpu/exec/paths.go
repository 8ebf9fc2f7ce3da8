package exec

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// paths says how a communicator's data can move. It follows from the peer table and from one agreement, so the
// ranks that must choose alike do.
type paths struct {
	allHaveGPUs bool // otherwise calls on device memory must be able to meet calls on host memory
	peerAccess  bool // this rank and each rank of its host that shares can map each other's memory
	windows     bool // that is so for all the ranks of every host
	oneGPU      bool // the ranks are on one host, and all share one GPU
	lockstep    bool // the ranks are on one host, and their kernels can all run at once

	oneContext    bool // the ranks are all in this process, and on this GPU
	sharesContext bool // at least one other is
	sharesGPU     bool // another rank of the communicator uses this rank's GPU
	linkBlocks    int  // the most thread blocks of a kernel that waits
}

func (x *Executor) pathsWithoutPeerAccess() paths {
	p := paths{allHaveGPUs: true, oneGPU: x.size() == 1}
	inThisContext := 0
	for rank := range x.config.Peers {
		info, hasGPU := gpu.DecodePeerInfo(x.config.Peers[rank].GPU)
		p.allHaveGPUs = p.allHaveGPUs && hasGPU
		p.sharesGPU = p.sharesGPU || hasGPU && rank != x.config.Rank && info.SameGPU(&x.self.PeerInfo)
		if info.Identity == x.self.Identity {
			inThisContext++
		}
	}
	p.oneContext, p.sharesContext = inThisContext == x.size(), inThisContext > 1
	// The kernels of all the ranks that wait for each other on this GPU must fit on it together.
	p.linkBlocks = max(min(gpu.LinkBlocks, x.device.MaxTaskBlocks()/inThisContext), 1)
	return p
}

// ProbePeerAccess tests with data whether this rank can use the memory of the others on its host.
// Of the other processes on one GPU, it tests only the first.
func (x *Executor) ProbePeerAccess() error {
	tested := make(map[[16]byte]bool)
	for _, p := range x.peers {
		if p == x.self || !p.Shares || !x.self.Shares {
			continue
		}
		x.mustRegister = true
		if x.needsIPC(p) && tested[p.GPU] {
			continue
		}
		if err := x.device.TestAccess(&p.PeerInfo); err != nil {
			return fmt.Errorf("cannot use the memory of rank %d: %w", p.rank, err)
		}
		tested[p.GPU] = tested[p.GPU] || x.needsIPC(p) && !p.Apart
	}
	if !x.mustRegister {
		return nil
	}
	// A thread that waits for a held stream may have locked the driver, and that must not block a repair.
	// So a communicator that is made while a stream waits leaves the registration to its first operation.
	return x.device.TryRegister(x.registerSharedState)
}

// EnablePeerAccess lets the ranks of a host use each other's memory. Call it only if ProbePeerAccess has succeeded on every rank.
func (x *Executor) EnablePeerAccess() {
	p := &x.paths
	p.peerAccess = x.self.Shares && x.mustRegister
	p.windows = p.allHaveGPUs && !slices.ContainsFunc(x.config.Topology.Hosts, x.someRankDoesNotShare)
	if !p.windows || len(x.peers) < x.size() {
		return
	}
	p.oneGPU, p.lockstep = true, len(x.peers) <= gpu.MaxLockstepRanks
	for i, a := range x.peers {
		for _, b := range x.peers[:i] {
			p.oneGPU = p.oneGPU && a.SameGPU(&b.PeerInfo)
			takeTurns := a.SameGPU(&b.PeerInfo) && a.Process != b.Process
			p.lockstep = p.lockstep && !takeTurns
		}
	}
}

func (x *Executor) someRankDoesNotShare(host []int) bool {
	return len(host) > 1 && slices.ContainsFunc(host, func(rank int) bool {
		info, _ := gpu.DecodePeerInfo(x.config.Peers[rank].GPU)
		return !info.Shares
	})
}

// mappedFrom is the size from which ranks of one process on one GPU gain more from the mapped algorithm, which moves
// each byte once, than from the fast path, which does without the CPU.
const mappedFrom = 8 << 20

// isMapped reports whether a collective goes by the mapped algorithm, which neither rounds to blocks nor writes a source.
func (x *Executor) isMapped(shape *operation.Shape) bool {
	if !x.paths.oneGPU || shape.Feedback || x.config.Planner.Quantizes(shape) {
		return false
	}
	return !x.paths.lockstep || shape.Kind.Pairwise() || largerBufferBytes(&shape.Call, x.size()) >= mappedFrom
}

// localPeer returns a rank's entry if its GPU and this rank's can copy a message between them, and otherwise nil.
func (x *Executor) localPeer(rank int) *peer {
	t := x.config.Topology
	if t.HostIndex(rank) != t.HostIndex(x.config.Rank) {
		return nil
	}
	if p := x.peers[t.Index(rank)]; p == x.self || x.paths.peerAccess && p.Shares {
		return p
	}
	return nil
}

// needsIPC reports whether a peer is in another process.
func (x *Executor) needsIPC(p *peer) bool { return p.Process != x.self.Process }

// onSameGPU reports whether a peer may map this rank's buffers, and not only its window.
func (x *Executor) onSameGPU(p *peer) bool { return p == x.self || p.SameGPU(&x.self.PeerInfo) }
