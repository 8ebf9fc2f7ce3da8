// Package topotest builds made-up sysfs trees for tests, with the directories and links that Linux makes.
package topotest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// Sysfs is a tree in a test's temporary directory. A device's path is relative to the tree's directory "devices",
// as in pci0000:00/0000:00:03.0.
type Sysfs struct {
	Root string
	// GPUs lists the GPUs in the order in which they were added, as a driver would report them.
	GPUs []topo.GPU

	t testing.TB
}

// New returns an empty tree.
func New(t testing.TB) *Sysfs { return &Sysfs{Root: t.TempDir(), t: t} }

// Read returns the tree's hardware, as a process sees it to which all GPUs are visible.
func (s *Sysfs) Read() topo.Hardware { return topo.ReadHardware(s.Root, s.GPUs) }

func (s *Sysfs) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Write sets an attribute of a device.
func (s *Sysfs) Write(device, name string, value any) {
	file := filepath.Join(s.Root, "devices", device, name)
	s.must(os.MkdirAll(filepath.Dir(file), 0o755))
	s.must(os.WriteFile(file, fmt.Appendln(nil, value), 0o644))
}

// link makes a relative link to a device. The link's own path is relative to the root.
func (s *Sysfs) link(path, device string) {
	target, err := filepath.Rel(filepath.Dir(path), filepath.Join("devices", device))
	s.must(err)
	s.must(os.MkdirAll(filepath.Join(s.Root, filepath.Dir(path)), 0o755))
	s.must(os.Symlink(target, filepath.Join(s.Root, path)))
}

// Function adds a PCI function with a link of 32 GT/s and 16 lanes.
func (s *Sysfs) Function(device, vendor, class string, node int) {
	s.Write(device, "vendor", vendor)
	s.Write(device, "class", class)
	s.Write(device, "numa_node", node)
	s.Write(device, "max_link_speed", "32.0 GT/s PCIe")
	s.Write(device, "max_link_width", 16)
	s.link("bus/pci/devices/"+filepath.Base(device), device)
}

// GPU adds an NVIDIA GPU.
func (s *Sysfs) GPU(device string, node int) {
	s.Function(device, "0x10de", "0x030200", node)
	address, err := topo.ParsePCIAddress(filepath.Base(device))
	s.must(err)
	s.GPUs = append(s.GPUs, topo.GPU{Location: topo.Location{Address: address}, Model: "Made-up GPU"})
}

// RDMA adds an RDMA adapter with one active port.
func (s *Sysfs) RDMA(device string, node int, name string, gbps int) {
	s.Function(device, "0x15b3", "0x020700", node)
	dir := s.Class("infiniband", device, name)
	s.Write(dir, "ports/1/state", "4: ACTIVE")
	s.Write(dir, "ports/1/rate", fmt.Sprint(gbps, " Gb/sec (4X NDR)"))
}

// Interface adds a network interface that is up to a device.
func (s *Sysfs) Interface(device, name string, mbps int) {
	dir := s.Class("net", device, name)
	s.Write(dir, "operstate", "up")
	s.Write(dir, "speed", mbps)
}

// Class adds a member of a class under a device, and returns its path. A member that has no hardware lies under "virtual".
func (s *Sysfs) Class(class, device, name string) string {
	dir := filepath.Join(device, class, name)
	s.Write(dir, "uevent", "")
	s.link(filepath.Join("class", class, name), dir)
	if device != "virtual" {
		s.link(filepath.Join("devices", dir, "device"), device)
	}
	return dir
}
