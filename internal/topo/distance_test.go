package topo_test

import (
	"fmt"
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

func TestDistancesFromTheFirstGPU(t *testing.T) {
	withoutNVLink := topotest.DGX(t)
	withoutNVLink.GPUs[0].NVLinkPeers = nil
	for name, c := range map[string]struct {
		sysfs *topotest.Sysfs
		want  string // to the GPUs, and to the adapters
	}{
		"DGX":            {topotest.DGX(t), "[X NVL NVL NVL NVL NVL NVL NVL] [PIX PXB PHB NODE NODE SYS SYS SYS SYS]"},
		"without NVLink": {withoutNVLink, "[X PXB NODE NODE SYS SYS SYS SYS] [PIX PXB PHB NODE NODE SYS SYS SYS SYS]"},
		"flat":           {topotest.FlatVM(t, 2, 1), "[X PHB] [PHB PHB]"},
		"Azure":          {topotest.Azure(t), "[X NODE SYS SYS SYS SYS SYS SYS] [? NODE NODE NODE SYS SYS SYS SYS SYS SYS]"},
	} {
		h := c.sysfs.Read()
		var gpus, adapters []topo.Distance
		for _, gpu := range h.GPUs {
			gpus = append(gpus, h.GPUs[0].DistanceTo(gpu.Location))
		}
		for _, adapter := range h.Adapters {
			adapters = append(adapters, h.GPUs[0].DistanceTo(adapter.Location))
		}
		if got := fmt.Sprint(gpus, adapters); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestPCIDistanceIsTheSameBothWays(t *testing.T) {
	const (
		port     = "pci0000:00/0000:00:01.0/"
		upstream = port + "0000:01:00.0/"
		vmd      = "pci0000:00/0000:00:0e.0/pci10000:00/"
	)
	for name, c := range map[string]struct {
		a, b    string
		nodeOfB int
		want    topo.Distance
	}{
		"two functions of a card": {port + "0000:01:00.0", port + "0000:01:00.1", 0, topo.PIX},
		"at different depths": {
			upstream + "0000:02:00.0/0000:03:00.0", upstream + "0000:02:01.0/0000:04:00.0/0000:05:00.0/0000:06:00.0", 0, topo.PXB,
		},
		"on the root bus and in a slot":   {"pci0000:00/0000:00:02.0", port + "0000:01:00.0", 0, topo.PHB},
		"two root ports of Intel's VMD":   {vmd + "10000:00:02.0/10000:01:00.0", vmd + "10000:00:03.0/10000:02:00.0", 0, topo.PHB},
		"two NUMA nodes on one guest bus": {"pci0000:00/0000:00:02.0", "pci0000:00/0000:00:03.0", 1, topo.SYS},
	} {
		s := topotest.New(t)
		s.GPU(c.a, 0)
		s.GPU(c.b, c.nodeOfB)
		gpus := s.Read().GPUs
		there, back := topo.PCIDistance(gpus[0].Location, gpus[1].Location), topo.PCIDistance(gpus[1].Location, gpus[0].Location)
		if there != c.want || back != c.want {
			t.Errorf("%s: got %v and %v, want %v", name, there, back, c.want)
		}
	}
}
