package control

import (
	"cmp"
	"fmt"
	"maps"
	"math/big"
	"slices"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/member"
)

// What follows is computed by every rank from the same roster, and so needs no agreement.

// Tuning settles the settings that shape plans, or says why they cannot be.
func (r Roster) Tuning() (algo.Tuning, error) {
	tuning := algo.Tuning{Reproducible: r[0].Reproducible, SingleCopy: true}
	for rank := range r {
		card := &r[rank]
		if card.Reproducible != tuning.Reproducible {
			return tuning, fmt.Errorf("TUTTI_REPRODUCIBLE is %v on rank 0 (%s) and %v on rank %d (%s)",
				tuning.Reproducible, r[0].Name, card.Reproducible, rank, card.Name)
		}
		tuning.SingleCopy = tuning.SingleCopy && card.SingleCopy
		tuning.Algorithm, tuning.ChunkSize = cmp.Or(tuning.Algorithm, card.Algorithm), cmp.Or(tuning.ChunkSize, card.ChunkSize)
	}
	return tuning, nil
}

// Topology groups the ranks that can share memory. A host on which any rank
// is detached does without. It fails if some two ranks have no transport in common.
func (r Roster) Topology(detached []int) (*algo.Topology, error) {
	type label struct {
		host  uint64
		alone int
	}
	broken := map[uint64]bool{0: true}
	for _, rank := range detached {
		broken[r[rank].Host] = true
	}
	labels := make([]label, len(r))
	for rank := range r {
		if labels[rank].host = r[rank].Host; broken[r[rank].Host] {
			labels[rank].alone = rank + 1
		}
	}
	// Most ranks are alike, so one of each kind is enough to compare with.
	type kind struct{ tcp, rdma bool }
	samples := make(map[kind][]int)
	for rank := range r {
		k := kind{r[rank].TCP, r[rank].RDMA}
		if s := samples[k]; s == nil || len(s) == 1 && labels[s[0]] != labels[rank] {
			samples[k] = append(s, rank)
		}
	}
	ranks := slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(samples))...)))
	for _, a := range ranks {
		for _, b := range ranks {
			if tcp, rdma := r.Between(a, b); labels[a] != labels[b] && !tcp && !rdma {
				return nil, fmt.Errorf("ranks %d (%s) and %d (%s) have no transport in common: they share no memory; %s; %s",
					a, r[a].Name, b, r[b].Name, r.reach(a), r.reach(b))
			}
		}
	}
	return algo.NewTopology(labels, r.Crowding()), nil
}

// Between says which transports a link between two ranks may use.
func (r Roster) Between(a, b int) (tcp, rdma bool) {
	return r[a].TCP && r[b].TCP, r[a].RDMA && r[b].RDMA
}

func (r Roster) reach(rank int) string {
	text := fmt.Sprintf("TUTTI_TRANSPORT on rank %d allows tcp", rank)
	if !r[rank].TCP {
		text = fmt.Sprintf("TUTTI_TRANSPORT on rank %d rules out tcp", rank)
	}
	if r[rank].NoRDMA != "" {
		text += ", and it has no RDMA because " + r[rank].NoRDMA
	}
	return text
}

// Crowding returns the greatest number of ranks to a core on any machine.
func (r Roster) Crowding() int {
	most := 1
	for _, ranks := range r.crowding() {
		most = max(most, ranks)
	}
	return most
}

// Crowded reports whether the ranks on a rank's machine outnumber the cores that they may use.
func (r Roster) Crowded(rank int) bool { return r.crowding()[r[rank].Machine] > 1 }

// crowding returns each machine's ranks per core, rounded up, in its tightest spot.
func (r Roster) crowding() map[uint64]int {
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
			{pool{machine: card.Machine}, 1000 * member.Set(all.Bytes()).Count()},
			{pool{machine: card.Machine, affinity: string(card.Cores)}, 1000 * member.Set(card.Cores).Count()},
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
