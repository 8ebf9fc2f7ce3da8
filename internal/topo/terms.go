package topo

import (
	"fmt"
	"maps"
	"slices"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// What follows is computed by every rank from the same roster, and so needs no agreement.

// Topology groups the ranks that can share memory. A host on which any rank
// is detached does without. It fails if some two ranks have no transport in common.
func (r PeerTable) Topology(detached []int) (*Topology, error) {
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
	samples := make(map[kind.Set][]int)
	for rank := range r {
		k := r[rank].Transports
		if s := samples[k]; s == nil || len(s) == 1 && labels[s[0]] != labels[rank] {
			samples[k] = append(s, rank)
		}
	}
	ranks := slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(samples))...)))
	for _, a := range ranks {
		for _, b := range ranks {
			if labels[a] != labels[b] && r.Between(a, b) == 0 {
				return nil, fmt.Errorf("ranks %d (%s) and %d (%s) have no transport in common: they share no memory; %s; %s",
					a, r[a].Name, b, r[b].Name, r.reach(a), r.reach(b))
			}
		}
	}
	return New(labels, r.RanksPerCore()), nil
}

// Between says which transports a link between two ranks may use.
func (r PeerTable) Between(a, b int) kind.Set { return r[a].Transports & r[b].Transports }

// reach says which transports between hosts a rank lacks, and why, for an error.
func (r PeerTable) reach(rank int) string {
	text := fmt.Sprintf("TUTTI_TRANSPORT on rank %d allows tcp", rank)
	if !r[rank].Transports.Has(kind.TCP) {
		text = fmt.Sprintf("TUTTI_TRANSPORT on rank %d rules out tcp", rank)
	}
	for _, m := range r[rank].Missing {
		text += fmt.Sprintf(", and it has no %s because %s", m.Kind.Title(), m.Reason)
	}
	return text
}
