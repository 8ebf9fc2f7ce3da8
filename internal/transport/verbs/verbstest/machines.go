package verbstest

import (
	"fmt"
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

// DGX adds a host with 8 GPUs and the InfiniBand adapters mlx5_0 to mlx5_7, as [topotest.DGX] lays them out.
func (f *Fabric) DGX() *Host {
	h := f.newHost(topotest.DGX(f.t))
	for rail := range 8 {
		h.attach(&Adapter{Name: fmt.Sprint("mlx5_", rail), network: infiniBand, rail: rail})
	}
	return h
}

// SRIOV adds a virtual machine with one GPU, and the InfiniBand virtual functions mlx5_0 and mlx5_1, which require a GRH.
func (f *Fabric) SRIOV() *Host {
	h := f.newHost(topotest.FlatVM(f.t, 1, 2))
	for rail := range 2 {
		h.attach(&Adapter{Name: fmt.Sprint("mlx5_", rail), network: infiniBand, rail: rail, grhRequired: true})
	}
	return h
}

// RoutedRoCE adds a host without GPUs that has up to 8 RoCE adapters, named from mlx5_0. The first half are on NUMA node 0,
// and the rest on node 1. Each port is alone in a /31 subnet with its router. Its GIDs 0 and 1 are link-local,
// 2 and 3 are IPv4, and the odd ones are RoCE v2.
//
// The addresses mislead. The port of another host whose address is most like a port's own is on a different rail,
// unless the positions of the two hosts in the fabric differ by a multiple of the number of rails.
func (f *Fabric) RoutedRoCE(rails int) *Host {
	if rails < 1 || rails > 8 {
		f.t.Fatalf("a host cannot have %d rails", rails)
	}
	s := topotest.New(f.t)
	h := f.newHost(s)
	for rail := range rails {
		name := fmt.Sprint("mlx5_", rail)
		function := fmt.Sprintf("pci0000:%02x/0000:%02[1]x:01.0/0000:%02x:00.0", 0x10*(rail+1), 0x10*(rail+1)+1)
		s.RDMA(function, 2*rail/rails, name, 400)
		s.Interface(function, fmt.Sprint("eth", rail), 400_000)
		block := (rail + h.index) % rails
		ip := netip.AddrFrom4([4]byte{10, byte(128 + 16*block), byte(h.index >> 7), byte(2*h.index + 1)})
		h.attach(&Adapter{Name: name, network: routedEthernet, rail: rail, ip: ip})
	}
	return h
}

// FrontEnd adds a host as [topotest.Azure] lays it out. The adapters mlx5_ib0 to mlx5_ib7 are InfiniBand.
// The slow adapter mlx5_an0 is RoCE, and shares a subnet with its namesakes on the other hosts.
func (f *Fabric) FrontEnd() *Host {
	h := f.newHost(topotest.Azure(f.t))
	for rail := range 8 {
		h.attach(&Adapter{Name: fmt.Sprint("mlx5_ib", rail), network: infiniBand, rail: rail})
	}
	ip := netip.AddrFrom4([4]byte{10, 0, byte(h.index >> 7), byte(4 + h.index&127)})
	h.attach(&Adapter{Name: "mlx5_an0", network: frontEnd, rail: 8, ip: ip})
	return h
}

// EFA adds a virtual machine with the devices efa_0 and efa_1, which have no reliable-connected queue pairs.
func (f *Fabric) EFA() *Host {
	s := topotest.FlatVM(f.t, 0, 0)
	h := f.newHost(s)
	for rail := range 2 {
		name := fmt.Sprint("efa_", rail)
		function := fmt.Sprintf("pci0000:00/0000:00:%02x.0", 0x10+rail)
		s.RDMA(function, -1, name, 100)
		s.Write(function, "vendor", "0x1d0f")
		h.attach(&Adapter{Name: name, network: elasticFabric, rail: rail})
	}
	return h
}

// newHost adds a host without adapters. The caller must not hold the mutex.
func (f *Fabric) newHost(s *topotest.Sysfs) *Host {
	h := &Host{Sysfs: s, fabric: f, id: lastHostID.Add(1)}
	hostsByID.Store(h.id, h)
	f.locked(func() {
		h.index = len(f.hosts)
		f.hosts = append(f.hosts, h)
	})
	return h
}

// attach gives its addresses to an adapter that is already in the host's sysfs, and connects it to the fabric.
// The caller must not hold the mutex.
func (h *Host) attach(a *Adapter) {
	f := h.fabric
	a.host = h
	a.fabric = f
	a.inlineLimit = 512
	f.locked(func() {
		f.adapters = append(f.adapters, a)
		a.assignAddresses(len(f.adapters))
		a.device = a.newDevice()
		h.adapters = append(h.adapters, a)
	})
	a.describe()
}
