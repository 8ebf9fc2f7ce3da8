package topo_test

import (
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

// names lists the adapters without the prefix that most of them share.
func names(adapters []topo.Adapter) string {
	var list []string
	for _, a := range adapters {
		list = append(list, strings.TrimPrefix(a.Name, "mlx5_"))
	}
	return strings.Join(list, " ")
}

func nearest(h topo.Hardware, ordinal int) topo.Adapter {
	adapter, _ := h.NearestAdapter(ordinal)
	return adapter
}

func TestAdaptersAreSharedOutAlikeWhicheverGPUsAreVisible(t *testing.T) {
	const upstream = "pci0000:00/0000:00:01.0/0000:01:00.0/"
	unequal := topotest.New(t) // only the second GPU shares a switch with an adapter
	unequal.GPU("pci0000:00/0000:00:00.0", 0)
	unequal.GPU(upstream+"0000:02:00.0/0000:03:00.0", 0)
	unequal.RDMA(upstream+"0000:02:01.0/0000:04:00.0", 0, "near", 400)
	unequal.RDMA("pci0000:80/0000:80:00.0", 0, "far", 400)

	dualPort := topotest.FlatVM(t, 3, 2)
	dualPort.RDMA("pci0000:00/0000:00:10.1", -1, "0b", 200)
	dualPort.RDMA("pci0000:00/0000:00:11.1", -1, "1b", 200)

	oneDown := topotest.DGX(t)
	oneDown.Write("../class/infiniband/mlx5_2", "ports/1/state", "1: DOWN")

	for name, c := range map[string]struct {
		sysfs *topotest.Sysfs
		want  string
	}{
		"DGX":              {topotest.DGX(t), "0 1 2 3 4 5 6 7"},
		"flat":             {topotest.FlatVM(t, 8, 8), "0 1 2 3 4 5 6 7"},
		"Azure":            {topotest.Azure(t), "ib0 ib1 ib2 ib3 ib4 ib5 ib6 ib7"},
		"too few adapters": {topotest.FlatVM(t, 8, 3), "0 1 2 0 1 2 0 1"},
		"no RDMA":          {topotest.FlatVM(t, 2, 0), "eth0 eth0"},
		"one is down":      {oneDown, "0 1 3 3 4 5 6 7"},
		"unequal":          {unequal, "far near"},
		"dual-port cards":  {dualPort, "0 1 0b"},
	} {
		all := c.sysfs.Read()
		var together, alone []topo.Adapter
		for ordinal, gpu := range c.sysfs.GPUs {
			together = append(together, nearest(all, ordinal))
			one := topo.ReadHardware(c.sysfs.Root, []topo.GPU{gpu})
			alone = append(alone, nearest(one, 0))
		}
		if names(together) != c.want || names(alone) != c.want {
			t.Errorf("%s: got %q, and %q with one GPU visible, want %q", name, names(together), names(alone), c.want)
		}
	}
}

func TestGPUsThatSysfsDoesNotShowStillGetTheirOwnAdapters(t *testing.T) {
	h := topo.ReadHardware(topotest.FlatVM(t, 0, 2).Root, topotest.DGX(t).GPUs[:2])
	for ordinal, want := range []string{"0", "1"} {
		if got := names([]topo.Adapter{nearest(h, ordinal)}); got != want {
			t.Errorf("GPU %d: got %s, want %s", ordinal, got, want)
		}
	}
}
