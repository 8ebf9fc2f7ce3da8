package topo

import (
	"reflect"
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

func TestAHostWithADetachedRankSharesNoMemory(t *testing.T) {
	var peers PeerTable
	for _, host := range []uint64{7, 9, 7, 9, 0, 0} {
		peers = append(peers, PeerInfo{Host: host, Transports: kind.SetOf(kind.TCP)})
	}
	topology, err := peers.Topology([]int{3})
	if want := [][]int{{0, 2}, {1}, {3}, {4}, {5}}; err != nil || !reflect.DeepEqual(topology.Hosts, want) {
		t.Errorf("got %v, %v, want %v", topology, err, want)
	}
}
