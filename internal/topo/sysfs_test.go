package topo_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

func describe(l topo.Location) string {
	return fmt.Sprintf("[%v] node %d, %g x%d", l.Address, l.NUMANode, l.LinkSpeed, l.LinkWidth)
}

func wantAdapters(t *testing.T, adapters []topo.Adapter, want ...string) {
	t.Helper()
	var got []string
	for _, a := range adapters {
		got = append(got, fmt.Sprintf("%s %v %s, RDMA %t, up %t at %g", a.Name, a.Interfaces, describe(a.Location), a.RDMA, a.Up, a.Gbps))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestAnAdapterIsListedOnceWithItsInterfaces(t *testing.T) {
	h := topotest.DGX(t).Read()
	if len(h.GPUs) != 8 || len(h.HiddenGPUs) != 0 || len(h.Adapters) != 9 {
		t.Fatalf("got %+v", h)
	}
	if got := describe(h.GPUs[7].Location); got != "[0000:79:00.0] node 1, 32 x16" {
		t.Error("got", got)
	}
	wantAdapters(t, h.Adapters[:3],
		"mlx5_0 [ib0] [0000:16:00.0] node 0, 32 x16, RDMA true, up true at 400",
		"mlx5_1 [ib1] [0000:1a:00.0] node 0, 32 x16, RDMA true, up true at 400",
		"eno1 [] [0000:1f:00.0] node 0, 32 x16, RDMA false, up true at 10")
}

func TestAMachineWithoutAGPUStillHasAdapters(t *testing.T) {
	s := topotest.FlatVM(t, 0, 0)
	s.Write(s.Class("infiniband", "virtual", "rxe0"), "ports/1/state", "1: DOWN")
	h := s.Read()
	if h.GPUs != nil || h.HiddenGPUs != nil {
		t.Errorf("got %+v", h)
	}
	wantAdapters(t, h.Adapters,
		"rxe0 [] [] node -1, 0 x0, RDMA true, up false at 0",
		"eth0 [] [0000:00:03.0] node -1, 32 x16, RDMA false, up true at 0")
}

func TestAdaptersAreFoundUnderTheVMBus(t *testing.T) {
	adapters := topotest.Azure(t).Read().Adapters
	wantAdapters(t, slices.Delete(adapters, 2, 9),
		"eth0 [] [] node -1, 0 x0, RDMA false, up true at 100",
		"mlx5_an0 [] [7870:00:00.0] node 0, 32 x16, RDMA true, up true at 100",
		"mlx5_ib7 [] [10003:00:00.0] node 3, 32 x16, RDMA true, up true at 400")
}

func TestALinkIsLimitedByBothOfItsEnds(t *testing.T) {
	const port, gpu = "pci0000:00/0000:00:01.0", "pci0000:00/0000:00:01.0/0000:01:00.0"
	for _, c := range []struct{ device, speed, width, want string }{
		{port, "2.5 GT/s PCIe", "8", "2.5 x8"},
		{port, "64.0 GT/s PCIe", "32", "32 x16"},
		{port, "Unknown", "0", "32 x16"},
		{gpu, "8 GT/s", "4", "8 x4"},
		{gpu, "Unknown", "255", "0 x0"},
	} {
		s := topotest.New(t)
		s.GPU(gpu, 0)
		s.Write(c.device, "max_link_speed", c.speed)
		s.Write(c.device, "max_link_width", c.width)
		if got := describe(s.Read().GPUs[0].Location); got != "[0000:01:00.0] node 0, "+c.want {
			t.Errorf("%v: got %s", c, got)
		}
	}
}

func TestWhatSysfsDoesNotShowIsUnknown(t *testing.T) {
	s := topotest.FlatVM(t, 2, 2)
	for _, missing := range []string{
		"08.0", "09.0/numa_node", "09.0/max_link_speed", "09.0/max_link_width",
		"03.0/virtio2/net/eth0/operstate", "10.0/infiniband/mlx5_0/ports", "11.0",
	} {
		if err := os.RemoveAll(filepath.Join(s.Root, "devices/pci0000:00/0000:00:"+missing)); err != nil {
			t.Fatal(err)
		}
	}
	h := s.Read()
	wantAdapters(t, h.Adapters,
		"mlx5_1 [] [] node -1, 0 x0, RDMA true, up false at 0",
		"eth0 [] [0000:00:03.0] node -1, 32 x16, RDMA false, up false at 0",
		"mlx5_0 [] [0000:00:10.0] node -1, 32 x16, RDMA true, up false at 0")

	withoutSysfs := topo.ReadHardware(filepath.Join(s.Root, "absent"), s.GPUs)
	wantAdapters(t, withoutSysfs.Adapters)
	for _, gpus := range [][]topo.GPU{h.GPUs, withoutSysfs.GPUs} {
		got := fmt.Sprint(describe(gpus[0].Location), "; ", describe(gpus[1].Location), "; ", gpus[0].DistanceTo(gpus[1].Location))
		if got != "[0000:00:08.0] node -1, 0 x0; [0000:00:09.0] node -1, 0 x0; ?" {
			t.Error("got", got)
		}
	}
}
