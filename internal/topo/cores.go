package topo

import (
	"bytes"
	"math/big"
	"math/bits"
	"slices"
)

// RanksPerCore returns the greatest number of ranks to a core on any machine.
func (r PeerTable) RanksPerCore() int {
	most := 1
	for _, ranks := range r.crowding() {
		most = max(most, ranks)
	}
	return most
}

// Oversubscribed reports whether the ranks on a rank's machine outnumber the cores that they may use.
func (r PeerTable) Oversubscribed(rank int) bool { return r.crowding()[r[rank].Machine] > 1 }

// crowding returns each machine's ranks per core, rounded up, in its tightest spot.
func (r PeerTable) crowding() map[uint64]int {
	// A pool is some ranks and what they share: a machine, an affinity or a quota.
	type pool struct {
		machine, quotaGroup uint64
		affinity            string
	}
	ranks, millicores := make(map[pool]int), make(map[pool]int)
	cores := make(map[uint64]*big.Int)
	for rank := range r {
		card := &r[rank]
		if cores[card.Machine] == nil {
			cores[card.Machine] = new(big.Int)
		}
		all := cores[card.Machine].Or(cores[card.Machine], new(big.Int).SetBytes(card.Cores))
		for _, shared := range [...]struct {
			pool
			capacity int
		}{
			{pool{machine: card.Machine}, 1000 * countCPUs(all.Bytes())},
			{pool{machine: card.Machine, affinity: string(card.Cores)}, 1000 * countCPUs(card.Cores)},
			{pool{machine: card.Machine, quotaGroup: card.QuotaGroup + 1}, card.Quota},
		} {
			if p := shared.pool; shared.capacity > 0 {
				ranks[p], millicores[p] = ranks[p]+1, shared.capacity
			}
		}
	}
	crowding := make(map[uint64]int)
	for p, n := range ranks {
		crowding[p.machine] = max(crowding[p.machine], (1000*n+millicores[p]-1)/millicores[p])
	}
	return crowding
}

// PreferredCPU spreads the ranks that have the same cores as this one over them, in turn, so that the next rank can run while one does. It returns
// this one's core, the others that get it, and how many were spread: none, if there are cores enough for all.
func (r PeerTable) PreferredCPU(rank int) (core int, sharers []int, among int) {
	var rivals, cores []int
	for other := range r {
		if r[other].Machine == r[rank].Machine && bytes.Equal(r[other].Cores, r[rank].Cores) {
			rivals = append(rivals, other)
		}
	}
	affinity := new(big.Int).SetBytes(r[rank].Cores)
	for core := range affinity.BitLen() {
		if affinity.Bit(core) == 1 {
			cores = append(cores, core)
		}
	}
	if len(cores) == 0 || len(rivals) <= len(cores) {
		return 0, nil, 0
	}
	turn := slices.Index(rivals, rank) % len(cores)
	for i := turn; i < len(rivals); i += len(cores) {
		if rivals[i] != rank {
			sharers = append(sharers, rivals[i])
		}
	}
	first := int(uint32(r[rivals[0]].Incarnation)) // at random, or all jobs would put their spare ranks on the same cores
	return cores[(first+turn)%len(cores)], sharers, len(rivals)
}

// countCPUs returns the number of CPUs in an affinity mask.
func countCPUs(mask []byte) (n int) {
	for _, b := range mask {
		n += bits.OnesCount8(b)
	}
	return n
}
