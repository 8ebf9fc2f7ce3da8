package topo

import (
	"bytes"
	"math/big"
	"math/bits"
	"slices"
)

// RanksPerCore returns the greatest number of ranks per core on any machine, rounded up.
func (t PeerTable) RanksPerCore() int {
	most := 1
	for _, ranks := range t.ranksPerCoreByMachine() {
		most = max(most, ranks)
	}
	return most
}

// Oversubscribed reports whether some ranks on a rank's machine outnumber the cores that they may use.
func (t PeerTable) Oversubscribed(rank int) bool {
	return t.ranksPerCoreByMachine()[t[rank].Machine] > 1
}

// ranksPerCoreByMachine returns the ranks per core, rounded up, in the most oversubscribed pool of each machine.
// A pool is some ranks and the CPU time that they share: the whole machine, one affinity mask, or one cgroup's quota.
func (t PeerTable) ranksPerCoreByMachine() map[uint64]int {
	type pool struct {
		machine    uint64
		affinity   string
		quotaGroup uint64 // one more than PeerInfo.QuotaGroup, or 0 in a pool of another sort
	}
	ranks := make(map[pool]int)
	millicores := make(map[pool]int)
	join := func(p pool, capacity int) {
		if capacity > 0 {
			ranks[p]++
			millicores[p] = capacity
		}
	}
	unions := make(map[uint64]*big.Int) // of the affinity masks so far, by machine
	for rank := range t {
		peer := &t[rank]
		if unions[peer.Machine] == nil {
			unions[peer.Machine] = new(big.Int)
		}
		union := unions[peer.Machine]
		union.Or(union, new(big.Int).SetBytes(peer.Cores))
		join(pool{machine: peer.Machine}, 1000*countCPUs(union.Bytes()))
		join(pool{machine: peer.Machine, affinity: string(peer.Cores)}, 1000*countCPUs(peer.Cores))
		join(pool{machine: peer.Machine, quotaGroup: peer.QuotaGroup + 1}, peer.Quota)
	}
	most := make(map[uint64]int)
	for p, n := range ranks {
		most[p.machine] = max(most[p.machine], (1000*n+millicores[p]-1)/millicores[p])
	}
	return most
}

// PreferredCPU assigns a core to a rank that is oversubscribed. The ranks of a machine that have the same affinity take its
// cores in turn, so that consecutive ranks can run at the same time. Package progress moves the ranks to their cores.
//
// It returns this rank's core, the other ranks that get the same core, and the number of ranks that were assigned cores.
// That number is 0 if there are cores enough for all, and the rank then has no preferred CPU.
func (t PeerTable) PreferredCPU(rank int) (core int, sharers []int, among int) {
	var peers, cores []int
	for other := range t {
		if t[other].Machine == t[rank].Machine && bytes.Equal(t[other].Cores, t[rank].Cores) {
			peers = append(peers, other)
		}
	}
	affinity := new(big.Int).SetBytes(t[rank].Cores)
	for core := range affinity.BitLen() {
		if affinity.Bit(core) == 1 {
			cores = append(cores, core)
		}
	}
	if len(cores) == 0 || len(peers) <= len(cores) {
		return 0, nil, 0
	}
	turn := slices.Index(peers, rank) % len(cores)
	for i := turn; i < len(peers); i += len(cores) {
		if peers[i] != rank {
			sharers = append(sharers, peers[i])
		}
	}
	// The turns start at a random core. Otherwise all jobs would put their extra ranks on the same cores.
	first := int(uint32(t[peers[0]].Incarnation))
	return cores[(first+turn)%len(cores)], sharers, len(peers)
}

// countCPUs returns the number of CPUs in an affinity mask.
func countCPUs(mask []byte) (n int) {
	for _, b := range mask {
		n += bits.OnesCount8(b)
	}
	return n
}
