package topotest

import (
	"fmt"
	"testing"
)

// DGX returns a host of two sockets, with 8 GPUs on NVLink and the adapters mlx5_0 to mlx5_7, whose interfaces are ib0 to ib7.
// Each of four host bridges has a switch with two more switches below it, and each of those holds one GPU and one adapter.
// The host also has an NVSwitch, a VGA chip, and the slow interface eno1 on the first host bridge.
func DGX(t testing.TB) *Sysfs {
	s := New(t)
	for i := range 8 {
		root, node := 0x10+0x20*(i/2), i/4
		bus := root + 3 + 4*(i%2)
		leaf := fmt.Sprintf("pci0000:%02x/0000:%02[1]x:01.0/0000:%02x:00.0/0000:%02x:%02x.0/0000:%02x:00.0", root, root+1, root+2, i%2, bus)
		adapter := fmt.Sprintf("%s/0000:%02x:01.0/0000:%02x:00.0", leaf, bus+1, bus+3)
		s.GPU(fmt.Sprintf("%s/0000:%02x:00.0/0000:%02x:00.0", leaf, bus+1, bus+2), node)
		s.RDMA(adapter, node, fmt.Sprint("mlx5_", i), 400)
		s.Interface(adapter, fmt.Sprint("ib", i), 400_000)
	}
	for i := range s.GPUs {
		for j, peer := range s.GPUs {
			if i != j {
				s.GPUs[i].NVLinkPeers = append(s.GPUs[i].NVLinkPeers, peer.Address)
			}
		}
	}
	s.Function("pci0000:00/0000:00:01.0/0000:01:00.0", "0x10de", "0x068000", 0)
	s.Function("pci0000:00/0000:00:02.0/0000:02:00.0", "0x1a03", "0x030000", 0)
	const management = "pci0000:10/0000:10:02.0/0000:1f:00.0"
	s.Function(management, "0x8086", "0x020000", 0)
	s.Interface(management, "eno1", 10_000)
	s.Class("net", "virtual", "lo")
	return s
}

// FlatVM returns a virtual machine that has every device on its root bus, and knows no NUMA node.
// It has the virtio interface eth0, and the given numbers of GPUs and of adapters, which are named from mlx5_0.
func FlatVM(t testing.TB, gpus, adapters int) *Sysfs {
	s := New(t)
	s.Function("pci0000:00/0000:00:03.0", "0x1af4", "0x020000", -1)
	s.Interface("pci0000:00/0000:00:03.0/virtio2", "eth0", -1)
	for i := range gpus {
		s.GPU(fmt.Sprintf("pci0000:00/0000:00:%02x.0", 0x08+i), -1)
	}
	for i := range adapters {
		s.RDMA(fmt.Sprintf("pci0000:00/0000:00:%02x.0", 0x10+i), -1, fmt.Sprint("mlx5_", i), 200)
	}
	return s
}

// Azure returns a Hyper-V guest, in which each device has a PCI domain of its own under the VMBus. Four NUMA nodes each
// hold two of 8 GPUs and two of the adapters mlx5_ib0 to mlx5_ib7. The slow front-end adapter mlx5_an0 has the lowest
// address of all adapters, and the synthetic interface eth0 is on no PCI bus.
func Azure(t testing.TB) *Sysfs {
	const vmbus = "LNXSYSTM:00/LNXSYBUS:00/PNP0A03:00/device:07/VMBUS:01/"
	inDomain := func(domain int) string {
		return fmt.Sprintf(vmbus+"47505500-%04x-0000-3130-444531454238/pci%04[1]x:00/%04[1]x:00:00.0", domain)
	}
	s := New(t)
	for i := range 8 {
		s.GPU(inDomain(1+i), i/2)
		s.RDMA(inDomain(0xfffc+i), i/2, fmt.Sprint("mlx5_ib", i), 400)
	}
	s.RDMA(inDomain(0x7870), 0, "mlx5_an0", 100)
	s.Interface(vmbus+"000d3a1f-2b3c-000d-3a1f-2b3c000d3a1f", "eth0", 100_000)
	return s
}
