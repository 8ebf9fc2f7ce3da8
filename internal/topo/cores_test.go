package topo

import (
	"slices"
	"testing"
)

func on(machine uint64, cores byte, quota int) PeerInfo {
	return PeerInfo{Machine: machine, Cores: []byte{cores}, Quota: quota}
}

func TestOversubscriptionFollowsAffinityAndQuota(t *testing.T) {
	for name, c := range map[string]struct {
		peers PeerTable
		want  []bool
	}{
		"a core each":        {PeerTable{on(1, 0b11, 0), on(1, 0b11, 0)}, []bool{false, false}},
		"bound apart":        {PeerTable{on(1, 0b01, 0), on(1, 0b10, 0)}, []bool{false, false}},
		"bound together":     {PeerTable{on(1, 0b01, 0), on(1, 0b01, 0), on(1, 0xfe, 0)}, []bool{true, true, true}},
		"under one quota":    {PeerTable{on(1, 0xff, 1500), on(1, 0xff, 1500)}, []bool{true, true}},
		"on another machine": {PeerTable{on(1, 1, 0), on(1, 1, 0), on(2, 1, 0)}, []bool{true, true, false}},
	} {
		for rank, want := range c.want {
			if c.peers.Oversubscribed(rank) != want {
				t.Errorf("%s: rank %d is oversubscribed: %v", name, rank, !want)
			}
		}
	}
}

func TestOnlyRanksThatOutnumberTheirCoresGetPreferredCPUs(t *testing.T) {
	peers := PeerTable{
		on(1, 0b1010, 0), on(2, 0b1010, 0), on(1, 0b1010, 0), on(1, 0b0101, 0), on(1, 0b1010, 0),
		on(3, 0xff, 500), on(3, 0xff, 500), on(4, 0, 0),
	}
	peers[0].Incarnation = 7 // so the second core comes first
	preferred := map[int]struct {
		core, among int
		sharers     []int
	}{0: {3, 3, []int{4}}, 2: {1, 3, nil}, 4: {3, 3, []int{0}}}
	for rank := range peers {
		want := preferred[rank]
		core, sharers, among := peers.PreferredCPU(rank)
		if core != want.core || among != want.among || !slices.Equal(sharers, want.sharers) {
			t.Errorf("rank %d has core %d with %v, among %d; want %+v", rank, core, sharers, among, want)
		}
	}
}
