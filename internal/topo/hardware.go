package topo

import (
	"math/big"
	"slices"
)

// Hardware describes the GPUs and network adapters of one machine. [ReadHardware] makes it.
type Hardware struct {
	// GPUs are those that this process can use, by CUDA ordinal.
	GPUs []GPU
	// HiddenGPUs are the machine's other NVIDIA GPUs, such as those that CUDA_VISIBLE_DEVICES leaves out.
	HiddenGPUs []Location
	// Adapters are ordered by PCI address, and then by name.
	Adapters []Adapter
	// NodeCPUs has a bit for each CPU of each NUMA node.
	NodeCPUs map[int]*big.Int
}

// GPU is a GPU that the CUDA driver shows to this process.
type GPU struct {
	Location
	Model string
	// NVLinkPeers are the other visible GPUs that this one reaches over NVLink.
	NVLinkPeers []PCIAddress
}

// Adapter is an RDMA device, or a physical network interface that belongs to none.
type Adapter struct {
	Location
	Name string
	RDMA bool
	// Interfaces are the network interfaces of an RDMA device.
	Interfaces []string
	Up         bool
	// Gbps is the total speed of the ports that are up, or 0 if it is unknown.
	Gbps float64
}

// VisibleGPUs asks the driver for the GPUs of this process, by ordinal. Of their locations it fills in only the addresses.
// If it cannot find out about NVLink, it returns the GPUs together with an error.
//
// Package cuda replaces it during initialisation, and nothing else writes it. A program without that package sees no GPU.
var VisibleGPUs = func() ([]GPU, error) { return nil, nil }

// DistanceTo returns the distance of the best path from the GPU to another GPU or to an adapter.
func (g GPU) DistanceTo(other Location) Distance {
	if slices.Contains(g.NVLinkPeers, other.Address) {
		return NVLink
	}
	return PCIDistance(g.Location, other)
}
