package verbstest

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
)

// describe adds the attributes of an adapter's port to sysfs, and the NUMA node that the adapter is on.
func (a *Adapter) describe() {
	s := a.host.Sysfs
	target, err := os.Readlink(a.classLink())
	if err != nil {
		a.fabric.t.Fatal(err)
	}
	a.classTarget = target
	_, dir, _ := strings.Cut(target, "devices/")
	port := dir + "/ports/1"
	s.Write(port, "lid", fmt.Sprintf("%#x", a.lid))
	s.Write(port, "link_layer", [...]string{"Unknown", "InfiniBand", "Ethernet"}[a.linkLayer()])
	for i := range gidTableLength {
		name := strconv.Itoa(i)
		switch {
		case i < len(a.gids):
			s.Write(port, "gids/"+name, gidText(a.gids[i].address))
			s.Write(port, "gid_attrs/types/"+name, a.gids[i].kind)
		case a.network == infiniBand: // an empty entry still shows the subnet prefix
			s.Write(port, "gids/"+name, gidText(netip.MustParseAddr("fe80::")))
		default:
			s.Write(port, "gids/"+name, gidText(netip.IPv6Unspecified()))
		}
	}
	for i := range a.pkeys() {
		s.Write(port, fmt.Sprint("pkeys/", i), fmt.Sprintf("%#x", pkeyAt(i)))
	}
	a.describeNode()
}

// describeNode adds the adapter's NUMA node. If the host knows its nodes, each has one CPU of the real machine,
// so that a thread can be bound to it. Otherwise node 0 has them all.
func (a *Adapter) describeNode() {
	text, _ := os.ReadFile(filepath.Join(a.classLink(), "device/numa_node"))
	node, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || node < 0 {
		a.host.Sysfs.Write("system/node/node0", "cpulist", fmt.Sprint("0-", runtime.NumCPU()-1))
		return
	}
	a.host.Sysfs.Write(fmt.Sprint("system/node/node", node), "cpulist", node%runtime.NumCPU())
}

// pkeyAt returns an entry of the partition key table, which is the same on every port.
func pkeyAt(index int) int {
	if index == 0 {
		return 0xffff
	}
	return 0x8000 | index
}

// gidText writes a GID as the kernel does, in eight groups of four digits.
func gidText(address netip.Addr) string {
	bytes := address.As16()
	var groups []string
	for i := 0; i < len(bytes); i += 2 {
		groups = append(groups, fmt.Sprintf("%x", bytes[i:i+2]))
	}
	return strings.Join(groups, ":")
}

func (a *Adapter) classLink() string {
	return filepath.Join(a.host.Sysfs.Root, "class/infiniband", a.Name)
}

// publishState shows the port's state in sysfs. The file is replaced whole, so that no reader finds it empty.
func (a *Adapter) publishState() {
	state := "4: ACTIVE\n"
	if a.down {
		state = "1: DOWN\n"
	}
	draft := filepath.Join(a.host.Sysfs.Root, "draft")
	a.host.check(os.WriteFile(draft, []byte(state), 0o644))
	a.host.check(os.Rename(draft, filepath.Join(filepath.Dir(a.classLink()), a.classTarget, "ports/1/state")))
}

// publishPeermem shows in sysfs whether the module nvidia-peermem is loaded.
func (h *Host) publishPeermem() {
	dir := filepath.Join(h.Sysfs.Root, "module/nvidia_peermem")
	if !h.peermem {
		h.check(os.RemoveAll(dir))
		return
	}
	h.check(os.MkdirAll(dir, 0o755))
	h.check(os.WriteFile(filepath.Join(dir, "version"), []byte("580.65.06\n"), 0o644))
}

// check records a failure to change sysfs. It cannot end the test, because any goroutine may be the caller.
func (h *Host) check(err error) {
	if err != nil {
		h.fabric.violate("the fake could not change sysfs: %v", err)
	}
}
