package topo

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// Topology groups the ranks that can share memory into hosts. The detached ranks are those that failed to map their host's
// memory. All the ranks of such a host do without it, and each becomes a host of its own.
// Topology fails if some two ranks have no transport in common.
func (t PeerTable) Topology(detached []int) (*Topology, error) {
	unshared := map[uint64]bool{0: true} // by PeerInfo.Host
	for _, rank := range detached {
		unshared[t[rank].Host] = true
	}
	labels := make([]hostLabel, len(t))
	for rank := range t {
		labels[rank].host = t[rank].Host
		if unshared[t[rank].Host] {
			labels[rank].alone = rank + 1
		}
	}
	if err := t.checkReachable(labels); err != nil {
		return nil, err
	}
	return New(labels, t.RanksPerCore()), nil
}

// hostLabel is equal for two ranks if they share memory.
type hostLabel struct {
	host  uint64
	alone int // one more than the rank if it shares memory with no other, or 0
}

// checkReachable checks that every two ranks on different hosts have a transport in common. It need not compare all pairs:
// for each set of transports, it is enough to take two ranks that have that set and are on different hosts.
func (t PeerTable) checkReachable(labels []hostLabel) error {
	samples := make(map[kind.Set][]int)
	var ranks []int
	for rank := range t {
		set := t[rank].Transports
		if s := samples[set]; s == nil || len(s) == 1 && labels[s[0]] != labels[rank] {
			samples[set] = append(s, rank)
			ranks = append(ranks, rank)
		}
	}
	for _, a := range ranks {
		for _, b := range ranks {
			if labels[a] != labels[b] && t.Between(a, b) == 0 {
				return fmt.Errorf("ranks %d (%s) and %d (%s) have no transport in common: they share no memory; %s; %s",
					a, t[a].Name, b, t[b].Name, t.reach(a), t.reach(b))
			}
		}
	}
	return nil
}

// Between says which transports a link between two ranks may use.
func (t PeerTable) Between(a, b int) kind.Set { return t[a].Transports & t[b].Transports }

// reach says which transports between hosts a rank lacks, and why, for an error.
func (t PeerTable) reach(rank int) string {
	text := fmt.Sprintf("TUTTI_TRANSPORT on rank %d allows tcp", rank)
	if !t[rank].Transports.Has(kind.TCP) {
		text = fmt.Sprintf("TUTTI_TRANSPORT on rank %d rules out tcp", rank)
	}
	for _, m := range t[rank].Missing {
		text += fmt.Sprintf(", and it has no %s because %s", m.Kind.Title(), m.Reason)
	}
	return text
}
