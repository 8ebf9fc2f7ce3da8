package topo_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

// taken lists the RDMA adapters that each claim takes while some are down.
func taken(s *topotest.Sysfs, claims []topo.Claim, down ...int) string {
	h := topo.ReadHardware(s.Root, nil)
	adapters := h.FastAdapters()
	for _, i := range down {
		adapters[i].Up = false
	}
	var lists []string
	for _, claim := range claims {
		var own []topo.Adapter
		for _, i := range h.Assign(claim, adapters).Taken {
			own = append(own, adapters[i])
		}
		lists = append(lists, names(own))
	}
	return strings.Join(lists, ", ")
}

func onGPUs(s *topotest.Sysfs) (claims []topo.Claim) {
	for _, gpu := range s.GPUs {
		claims = append(claims, topo.Claim{GPU: gpu.Address})
	}
	return claims
}

func onCores(masks ...byte) (claims []topo.Claim) {
	cores := slices.Collect(slices.Chunk(masks, 1))
	for i := range masks {
		claims = append(claims, topo.Claim{Cores: cores, Index: i})
	}
	return claims
}

func TestRanksTakeTheirNearestAdaptersAndStripeOverThoseLeftOver(t *testing.T) {
	dgx, twoEach, withStorage := topotest.DGX(t), topotest.FlatVM(t, 2, 4), topotest.DGX(t)
	dgx.Write("system/node/node0", "cpulist", "0-1,4")
	dgx.Write("system/node/node1", "cpulist", "2-3,5")
	withStorage.RDMA("pci0000:10/0000:10:03.0/0000:1e:00.0", 0, "storage", 400)
	const node0, node1, both = 0b010011, 0b101100, 0b111111
	for _, c := range []struct{ name, got, want string }{
		{"a GPU each", taken(dgx, onGPUs(dgx)), "0, 1, 2, 3, 4, 5, 6, 7"},
		{"two for each GPU", taken(twoEach, onGPUs(twoEach)), "0 2, 1 3"},
		{"a distant adapter is left over", taken(withStorage, onGPUs(withStorage)), "0, 1, 2, 3, 4, 5, 6, 7"},
		{"one is down", taken(dgx, onGPUs(dgx)[1:4], 2), "1, 0 1 3 4 5 6 7, 3"},
		{"every other has no cable", taken(dgx, onGPUs(dgx), 1, 3, 5, 7), "0, 0, 2, 2, 4, 4, 6, 6"},
		{"alone", taken(dgx, []topo.Claim{{}}), "0 1 2 3 4 5 6 7"},
		{"alone on one node", taken(dgx, onCores(node1)), "4 5 6 7"},
		{"bound to nodes", taken(dgx, onCores(node1, node0, 0b100, 0b1)), "4 6, 0 2, 5 7, 1 3"},
		{"not bound", taken(dgx, onCores(both, both)), "0 2 4 6, 1 3 5 7"},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, c.got, c.want)
		}
	}
}
