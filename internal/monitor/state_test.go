package monitor

import (
	"reflect"
	"slices"
	"testing"
)

func TestGossipMergesInAnyOrder(t *testing.T) {
	states := []state{
		{Detached: "\x01", Query: stragglerQuery{Number: 1, Seq: 4, Answered: "\x07", Arrived: "\x07"}},
		{Vanished: "\x00\x02", Query: stragglerQuery{Number: 2, Seq: 9, Answered: "\x01", Arrived: "\x01"}},
		{Detached: "\x04", Query: stragglerQuery{Number: 2, Seq: 8, Answered: "\x02"}},
		{Query: stragglerQuery{Number: 2, Seq: 8, Answered: "\x04", Arrived: "\x04"}},
	}
	want := state{Detached: "\x05", Vanished: "\x00\x02", Query: stragglerQuery{Number: 2, Seq: 8, Answered: "\x06", Arrived: "\x04"}}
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
