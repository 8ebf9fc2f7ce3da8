package control

import (
	"reflect"
	"slices"
	"testing"
)

func TestCrowdingFollowsAffinityAndQuota(t *testing.T) {
	on := func(machine uint64, cores byte, quota int) Card {
		return Card{Machine: machine, Cores: []byte{cores}, Quota: quota, TCP: true}
	}
	for name, c := range map[string]struct {
		roster Roster
		want   []bool
	}{
		"a core each":        {Roster{on(1, 0b11, 0), on(1, 0b11, 0)}, []bool{false, false}},
		"bound apart":        {Roster{on(1, 0b01, 0), on(1, 0b10, 0)}, []bool{false, false}},
		"bound together":     {Roster{on(1, 0b01, 0), on(1, 0b01, 0), on(1, 0xfe, 0)}, []bool{true, true, true}},
		"under one quota":    {Roster{on(1, 0xff, 1500), on(1, 0xff, 1500)}, []bool{true, true}},
		"on another machine": {Roster{on(1, 1, 0), on(1, 1, 0), on(2, 1, 0)}, []bool{true, true, false}},
	} {
		for rank, want := range c.want {
			if c.roster.Crowded(rank) != want {
				t.Errorf("%s: rank %d is crowded: %v", name, rank, !want)
			}
		}
	}
}

func TestAHostWithADetachedRankSharesNoMemory(t *testing.T) {
	var roster Roster
	for _, host := range []uint64{7, 9, 7, 9, 0, 0} {
		roster = append(roster, Card{Host: host, TCP: true})
	}
	topology, err := roster.Topology([]int{3})
	if want := [][]int{{0, 2}, {1}, {3}, {4}, {5}}; err != nil || !reflect.DeepEqual(topology.Hosts, want) {
		t.Errorf("got %v, %v, want %v", topology, err, want)
	}
}

func TestGossipMergesInAnyOrder(t *testing.T) {
	states := []state{
		{Detached: "\x01", Roll: rollCall{Number: 1, Seq: 4, Answered: "\x07", Arrived: "\x07"}},
		{Vanished: "\x00\x02", Roll: rollCall{Number: 2, Seq: 9, Answered: "\x01", Arrived: "\x01"}},
		{Detached: "\x04", Roll: rollCall{Number: 2, Seq: 8, Answered: "\x02"}},
		{Roll: rollCall{Number: 2, Seq: 8, Answered: "\x04", Arrived: "\x04"}},
	}
	want := state{Detached: "\x05", Vanished: "\x00\x02", Roll: rollCall{Number: 2, Seq: 8, Answered: "\x06", Arrived: "\x04"}}
	for start := range 2 * len(states) {
		if start == len(states) {
			slices.Reverse(states)
		}
		var merged state
		for i := range states {
			merged.merge(&states[(start+i)%len(states)])
		}
		if !reflect.DeepEqual(merged, want) || merged.merge(&states[0]) {
			t.Errorf("order %d gives %+v", start, merged)
		}
	}
}
