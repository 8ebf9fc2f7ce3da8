package algo

import (
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/algo/names"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/topo"
)

func TestTheTableHasEveryCollectiveAndEveryName(t *testing.T) {
	unused := slices.Clone(names.All)
	for kind := range operation.Limit {
		candidates := collectives[kind].algorithms
		if kind == operation.None || kind.PointToPoint() {
			continue
		}
		if len(candidates) == 0 || candidates[0].name != "direct" || candidates[0].suits != nil {
			t.Errorf(`%v needs a row in select.go that starts with a "direct" algorithm for every call`, kind)
		}
		for _, a := range candidates {
			if !slices.Contains(names.All, a.name) {
				t.Errorf("a user cannot force %s on %v", a.name, kind)
			}
			unused = slices.DeleteFunc(unused, func(name string) bool { return name == a.name })
		}
	}
	if len(unused) > 0 {
		t.Errorf("no collective has the algorithms %v", unused)
	}
}

func TestSmallBlocksTakeFewLinksAmongManyHosts(t *testing.T) {
	const hosts, most = topo.MaxRanks, 28
	for _, kind := range []operation.Kind{operation.AllGather, operation.ReduceScatter} {
		for _, rank := range []int{0, 1, 777} {
			shape := float32Sum(kind, 1)
			if p := NewPlanner(topo.New(topo.AllRanks(hosts), 1), rank, Tuning{}).Plan(shape); len(p.Peers) > most {
				t.Errorf("%v by %s takes rank %d to %d peers", kind, p.Algorithm, rank, len(p.Peers))
			}
		}
	}
}

func TestALargeReductionIsShardedBetweenOversubscribedHosts(t *testing.T) {
	shape := float32Sum(operation.AllReduce, 1<<24)
	if got := NewPlanner(topo.New([]int{0, 0, 1, 1, 2, 2, 3, 3}, 4), 0, Tuning{}).Plan(shape).Algorithm; got != "slices" {
		t.Errorf("got %s, which leaves most links idle", got)
	}
}

func TestCostModelFollowsTheSize(t *testing.T) {
	for _, labels := range [][]int{{0, 0, 0, 0}, {0, 0, 1, 1, 1, 2, 3}} {
		for count, want := range map[int64]string{2: "direct", 1 << 22: "slices"} {
			for rank := range labels {
				shape := float32Sum(operation.AllReduce, count)
				if got := NewPlanner(topo.New(labels, 1), rank, Tuning{}).Plan(shape).Algorithm; got != want {
					t.Errorf("rank %d of %v, %d elements: %s, want %s", rank, labels, count, got, want)
				}
			}
		}
	}
}
