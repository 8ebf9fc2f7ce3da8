package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Choice overrides which ports are used, and how.
type Choice struct {
	Devices []string // names, each with or without :port; all if empty
	GID     int      // an index in each port's table, or -1
}

// Port is one end of a possible rail.
type Port struct {
	Name     string // device:port
	Gbps     int
	Ethernet bool
	GID      netip.Addr
	GIDIndex int

	device *device
	number uint8
	lid    uint16
}

// Ports returns the ports that are active now. If there are none, it says why.
func (c Choice) Ports() ([]Port, error) {
	devices, err := listDevices()
	if err != nil {
		return nil, err
	}
	return c.portsIn(os.DirFS("/sys/class/infiniband"), devices)
}

// Present returns nil if there is a device to use, even if none of its ports is active now.
func (c Choice) Present() error {
	devices, err := listDevices()
	chosen := func(d *device) bool {
		named := func(name string) bool { return strings.HasPrefix(name+":", d.name+":") }
		return c.Devices == nil || slices.ContainsFunc(c.Devices, named)
	}
	if err == nil && !slices.ContainsFunc(devices, chosen) {
		_, err = c.Ports()
	}
	return err
}

func (c Choice) portsIn(sysfs fs.FS, devices []*device) (ports []Port, err error) {
	var all, reasons []string
	for _, d := range devices {
		entries, _ := fs.ReadDir(sysfs, path.Join(d.name, "ports"))
		for _, entry := range entries {
			p := Port{Name: d.name + ":" + entry.Name(), device: d}
			all = append(all, p.Name)
			if c.Devices != nil && !slices.Contains(c.Devices, d.name) && !slices.Contains(c.Devices, p.Name) {
				continue
			}
			number, _ := strconv.Atoi(entry.Name())
			p.number = uint8(number)
			dir, _ := fs.Sub(sysfs, path.Join(d.name, "ports", entry.Name()))
			if err := p.describe(dir, c.GID); err != nil {
				reasons = append(reasons, p.Name+" "+err.Error())
			} else {
				ports = append(ports, p)
			}
		}
	}
	slices.SortFunc(ports, func(a, b Port) int { return cmp.Compare(a.Name, b.Name) })
	switch {
	case ports != nil:
		return ports, nil
	case reasons != nil:
		return nil, errors.New(strings.Join(reasons, "; "))
	case all != nil:
		return nil, fmt.Errorf("TUTTI_RDMA_DEVICES names none of %v", all)
	}
	return nil, errors.New("there is no RDMA device")
}

func read(dir fs.FS, name string) string {
	text, _ := fs.ReadFile(dir, name) // a hole in the table of GIDs fails to read
	return strings.TrimSpace(string(text))
}

// describe fills in a port from its directory in sysfs, with the best GID, or with the one at the index forced unless that is -1.
func (p *Port) describe(dir fs.FS, forced int) error {
	if state := read(dir, "state"); !strings.HasSuffix(state, " ACTIVE") {
		return fmt.Errorf("is not active (%s)", state)
	}
	var rate float64
	_, _ = fmt.Sscan(read(dir, "rate"), &rate)
	lid, _ := strconv.ParseUint(read(dir, "lid"), 0, 16)
	p.Gbps = max(int(rate), 1)
	p.lid = uint16(lid)
	p.Ethernet = read(dir, "link_layer") == "Ethernet"

	best := 0
	table, _ := fs.ReadDir(dir, "gids")
	for index := range min(len(table), 256) {
		if forced >= 0 && index != forced {
			continue
		}
		gid, err := netip.ParseAddr(read(dir, fmt.Sprint("gids/", index)))
		if err != nil || gid.IsUnspecified() || gid == netip.MustParseAddr("fe80::") {
			continue
		}
		score := 1
		if p.Ethernet && forced < 0 {
			score = routability(gid, read(dir, fmt.Sprint("gid_attrs/types/", index)))
		}
		if score > best {
			best, p.GID, p.GIDIndex = score, gid, index
		}
		if score == 3 || !p.Ethernet {
			break
		}
	}
	switch {
	case best > 0:
		return nil
	case forced >= 0:
		return fmt.Errorf("has no GID at index %d", forced)
	}
	return errors.New("has no routable RoCE v2 GID: give its interface an address")
}

// routability scores a RoCE GID: 3 for IPv4, 2 for IPv6, and 0 for one that cannot cross a router.
func routability(gid netip.Addr, kind string) int {
	switch {
	case kind != "RoCE v2" || gid.IsLinkLocalUnicast():
		return 0
	case gid.Is4In6():
		return 3
	}
	return 2
}
