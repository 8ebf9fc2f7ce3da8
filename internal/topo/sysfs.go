package topo

import (
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// ReadHardware describes the machine whose sysfs is mounted at a directory, normally /sys. The GPUs are those that
// [VisibleGPUs] returned. It cannot fail: whatever sysfs does not show is left unknown, as containers often hide parts of it.
func ReadHardware(sysfs string, visible []GPU) Hardware {
	h := Hardware{GPUs: slices.Clone(visible), Adapters: readAdapters(sysfs), NodeCPUs: readNodes(sysfs)}
	devices := filepath.Join(sysfs, "bus/pci/devices")
	for i, gpu := range visible {
		h.GPUs[i].Location = Locate(filepath.Join(devices, gpu.Address.String()))
		h.GPUs[i].Address = gpu.Address
	}
	for _, dir := range entries(devices) {
		isVisible := slices.ContainsFunc(visible, func(g GPU) bool { return g.Address.String() == filepath.Base(dir) })
		if !isVisible && isNVIDIAGPU(dir) {
			h.HiddenGPUs = append(h.HiddenGPUs, Locate(dir))
		}
	}
	return h
}

// isNVIDIAGPU tells a GPU from NVIDIA's other PCI functions, such as NVSwitches and audio, and from a server's VGA chip.
func isNVIDIAGPU(dir string) bool {
	const nvidia, displayController = "0x10de", "0x03"
	return attribute(dir, "vendor") == nvidia && strings.HasPrefix(attribute(dir, "class"), displayController)
}

// readNodes reads the CPUs of each NUMA node, which sysfs lists as in "0-15,32-47".
func readNodes(sysfs string) map[int]*big.Int {
	nodes := make(map[int]*big.Int)
	for _, dir := range entries(filepath.Join(sysfs, "devices/system/node")) {
		var node int
		if _, err := fmt.Sscanf(filepath.Base(dir), "node%d", &node); err != nil {
			continue
		}
		nodes[node] = new(big.Int)
		for span := range strings.SplitSeq(attribute(dir, "cpulist"), ",") {
			first, last := 0, -1
			if found, _ := fmt.Sscanf(span, "%d-%d", &first, &last); found == 1 {
				last = first
			}
			for cpu := first; cpu <= last; cpu++ {
				nodes[node].SetBit(nodes[node], cpu, 1)
			}
		}
	}
	return nodes
}

func readAdapters(sysfs string) (adapters []Adapter) {
	for _, dir := range entries(filepath.Join(sysfs, "class/infiniband")) {
		adapters = append(adapters, readRDMADevice(dir))
	}
	for _, dir := range entries(filepath.Join(sysfs, "class/net")) {
		if _, err := os.Stat(filepath.Join(dir, "device")); err != nil {
			continue // a virtual interface has no device
		}
		nic := readInterface(dir)
		owner := slices.IndexFunc(adapters, func(a Adapter) bool { return a.RDMA && PCIDistance(a.Location, nic.Location) == Self })
		if owner >= 0 {
			adapters[owner].Interfaces = append(adapters[owner].Interfaces, nic.Name)
		} else {
			adapters = append(adapters, nic)
		}
	}
	slices.SortFunc(adapters, compareAdapters)
	return adapters
}

func readRDMADevice(dir string) Adapter {
	a := Adapter{Location: Locate(filepath.Join(dir, "device")), Name: filepath.Base(dir), RDMA: true}
	for _, port := range entries(filepath.Join(dir, "ports")) {
		if strings.HasSuffix(attribute(port, "state"), " ACTIVE") {
			a.Up = true
			a.Gbps += number(port, "rate", 0.0)
		}
	}
	return a
}

func readInterface(dir string) Adapter {
	a := Adapter{Location: Locate(filepath.Join(dir, "device")), Name: filepath.Base(dir)}
	state := attribute(dir, "operstate")
	a.Up = state == "up" || state == "unknown" // a driver that does not track its link leaves a working one unknown
	if a.Up {
		a.Gbps = max(number(dir, "speed", 0.0), 0) / 1000 // the file has Mbit/s, or -1
	}
	return a
}

// Locate follows a link to a device's directory, whose parents are the bridges above it. If the device is not itself a PCI
// function, as a virtio device is not, its location is that of the function that it lies under.
func Locate(link string) Location {
	dir, _ := filepath.EvalSymlinks(link) // a broken link gives an empty path, which has no PCI function in it
	for addressOf(dir) == 0 {
		if dir == filepath.Dir(dir) {
			return Location{NUMANode: -1}
		}
		dir = filepath.Dir(dir)
	}
	l := Location{Address: addressOf(dir), NUMANode: number(dir, "numa_node", -1), hostBridge: filepath.Dir(dir)}
	l.LinkSpeed = linkLimit[float64](dir, "max_link_speed")
	l.LinkWidth = linkLimit[int](dir, "max_link_width")
	if l.LinkWidth > 32 { // no link is that wide; a function that has no link may show all bits set
		l.LinkWidth = 0
	}
	for addressOf(l.hostBridge) != 0 {
		l.bridges = slices.Insert(l.bridges, 0, addressOf(l.hostBridge))
		l.hostBridge = filepath.Dir(l.hostBridge)
	}
	return l
}

// addressOf returns the address of the PCI function that a directory stands for, or 0 if it stands for something else.
func addressOf(dir string) PCIAddress {
	address, _ := ParsePCIAddress(filepath.Base(dir))
	return address
}

// linkLimit returns the lesser of a device's limit and that of the port above it. A virtual machine may show no such port.
func linkLimit[N int | float64](dir, name string) N {
	own := number[N](dir, name, 0)
	if port := number[N](filepath.Dir(dir), name, 0); port > 0 {
		return min(own, port)
	}
	return own
}

// entries returns the paths of a directory's entries, or none if it cannot be read.
func entries(dir string) (paths []string) {
	list, _ := os.ReadDir(dir)
	for _, entry := range list {
		paths = append(paths, filepath.Join(dir, entry.Name()))
	}
	return paths
}

// attribute returns the text of a file, or the empty string if it cannot be read.
func attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text))
}

// number returns the number with which a file begins, as in "16.0 GT/s PCIe", or the value for unknown if there is none.
func number[N int | float64](dir, name string, unknown N) N {
	var n N
	if _, err := fmt.Sscan(attribute(dir, name), &n); err != nil {
		return unknown
	}
	return n
}
