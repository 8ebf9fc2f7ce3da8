package topo

// Distance says what lies between two devices, in the words of `nvidia-smi topo -m`. A smaller distance is a better path.
type Distance int

// The distances, from the nearest.
const (
	// Self is the distance from a device to itself.
	Self Distance = iota
	// NVLink joins two GPUs directly or through NVSwitches.
	NVLink
	// PIX crosses at most one PCIe switch.
	PIX
	// PXB crosses several PCIe switches, and no host bridge.
	PXB
	// PHB crosses one host bridge, which is part of a CPU.
	PHB
	// NODE goes between two host bridges of one NUMA node. NCCL counts this as PHB.
	NODE
	// SYS goes between NUMA nodes.
	SYS
	// UnknownDistance means that sysfs does not show one of the devices on a PCI bus.
	UnknownDistance
)

func (d Distance) String() string {
	return [...]string{"X", "NVL", "PIX", "PXB", "PHB", "NODE", "SYS", "?"}[d]
}

// PCIDistance returns the distance between two locations over PCI, whether or not NVLink also joins them.
// Devices whose NUMA node is unknown count as being on one node.
func PCIDistance(a, b Location) Distance {
	shared := 0
	for shared < min(len(a.bridges), len(b.bridges)) && a.bridges[shared] == b.bridges[shared] {
		shared++
	}
	switch {
	case a.Address != 0 && a.Address == b.Address:
		return Self
	case a.hostBridge == "" || b.hostBridge == "":
		return UnknownDistance
	// A switch appears as two levels of bridges: its upstream port, and below that a downstream port for each slot.
	// So the paths to two devices on one switch differ only in their last bridge.
	case shared > 0 && max(len(a.bridges), len(b.bridges)) <= shared+1:
		return PIX
	case shared > 0:
		return PXB
	// A hypervisor may put the devices of several NUMA nodes under one host bridge, so the nodes are compared first.
	case a.NUMANode != b.NUMANode:
		return SYS
	case a.hostBridge == b.hostBridge:
		return PHB
	}
	return NODE
}
