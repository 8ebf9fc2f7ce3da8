package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// Port is one end of a possible rail.
type Port struct {
	Name     string // device:port
	Gbps     int
	Ethernet bool
	GID      netip.Addr
	GIDIndex int
	// Slow says that the port is a last resort, because others are much faster.
	Slow bool

	down     error // why it cannot be used now, or nil
	rail     int   // its number among the ports that are up
	adapter  string
	number   uint8
	lid      uint16
	dir      string // in sysfs
	location topo.Location
}

// errLinkLayer marks a port that can never be used.
var errLinkLayer = errors.New("is neither InfiniBand nor RoCE: such adapters, like EFA, have no reliable-connected queue pairs")

// scan returns the ports that the settings allow, up or down, by PCI address, with the slow ones last.
// If none of them is up it also says why.
func (c *Config) scan() (ports []Port, err error) {
	var names, reasons []string
	err = c.System.eachDevice(func(_ *Library, adapter string, _ uintptr) {
		dir := filepath.Join(c.System.sysfs, "class/infiniband", adapter)
		entries, _ := os.ReadDir(filepath.Join(dir, "ports"))
		for _, entry := range entries {
			p := Port{Name: adapter + ":" + entry.Name(), adapter: adapter, dir: filepath.Join(dir, "ports", entry.Name())}
			names = append(names, p.Name)
			if !c.allows(&p) {
				continue
			}
			number, _ := strconv.Atoi(entry.Name())
			p.number = uint8(number)
			p.location = topo.Locate(filepath.Join(dir, "device"))
			p.down = p.describe(os.DirFS(p.dir), c.GID)
			if p.down != nil {
				reasons = append(reasons, p.Name+" "+p.down.Error())
			}
			if !errors.Is(p.down, errLinkLayer) {
				ports = append(ports, p)
			}
		}
	})
	for _, p := range c.System.vanished(ports) {
		if c.allows(&p) {
			ports, reasons = append(ports, p), append(reasons, p.Name+" "+p.down.Error())
		}
	}
	switch {
	case err != nil:
		return nil, err
	case slices.ContainsFunc(ports, Port.isUp):
		return arrange(ports), nil
	case reasons != nil:
		return ports, errors.New(strings.Join(reasons, "; "))
	case names != nil:
		return nil, fmt.Errorf("TUTTI_RDMA_DEVICES names none of %v", names)
	}
	return nil, errors.New("there is no RDMA device")
}

func (c *Config) allows(p *Port) bool {
	return c.Devices == nil || slices.Contains(c.Devices, p.adapter) || slices.Contains(c.Devices, p.Name)
}

// vanished notes the ports that are present, and returns the others that have been. They count as down, since an adapter
// leaves sysfs while it is reset. It may come back under another name.
func (s *System) vanished(present []Port) (gone []Port) {
	s.seenMu.Lock()
	defer s.seenMu.Unlock()
	for _, old := range s.seen {
		isBack := func(p Port) bool {
			return p.Name == old.Name || old.location.Address != 0 && p.location.Address == old.location.Address && p.number == old.number
		}
		if !slices.ContainsFunc(present, isBack) {
			old.down = errors.New("has gone")
			gone = append(gone, old)
		}
	}
	s.seen = slices.Concat(present, gone)
	return gone
}

func (p Port) isUp() bool { return p.down == nil }

// arrange marks the slow ports, and puts all in order. A port that is down keeps its place, so that those after it pair with
// the same ports of a peer as before. Its speed is unknown, so it counts as fast if it has the link layer of the fastest.
func arrange(ports []Port) []Port {
	up := slices.DeleteFunc(slices.Clone(ports), func(p Port) bool { return !p.isUp() })
	fastest := slices.MaxFunc(up, func(a, b Port) int { return a.Gbps - b.Gbps })
	var fast, slow []Port
	slices.SortFunc(ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.location.Address, b.location.Address), cmp.Compare(a.Name, b.Name))
	})
	for _, p := range ports {
		p.Slow = p.Ethernet != fastest.Ethernet
		if p.isUp() {
			p.Slow = topo.IsSlow(float64(p.Gbps), float64(fastest.Gbps))
		}
		if p.Slow {
			slow = append(slow, p)
		} else {
			fast = append(fast, p)
		}
	}
	ports = append(fast, slow...)
	rails := 0
	for i := range ports {
		if ports[i].isUp() {
			ports[i].rail = rails
			rails++
		}
	}
	return ports
}

func attribute(dir fs.FS, name string) string {
	text, _ := fs.ReadFile(dir, name) // a hole in the table of GIDs fails to read
	return strings.TrimSpace(string(text))
}

// checkState returns an error unless the port with this directory in sysfs is active.
func checkState(dir fs.FS) error {
	if state := attribute(dir, "state"); !strings.HasSuffix(state, " ACTIVE") {
		return fmt.Errorf("is not active (%s)", state)
	}
	return nil
}

// describe fills in a port from its directory in sysfs. On RoCE it takes the GID at the index forced, or the best if that is -1.
func (p *Port) describe(dir fs.FS, forced int) error {
	switch attribute(dir, "link_layer") {
	case "Ethernet":
		p.Ethernet = true
	case "InfiniBand":
		forced = 0 // the only entry that such a port is sure to have
	default:
		return errLinkLayer
	}
	if err := checkState(dir); err != nil {
		return err
	}
	var rate float64
	_, _ = fmt.Sscan(attribute(dir, "rate"), &rate)
	lid, _ := strconv.ParseUint(attribute(dir, "lid"), 0, 16)
	p.Gbps = max(int(rate), 1)
	p.lid = uint16(lid)

	if forced >= 0 {
		p.GID, p.GIDIndex = gidAt(dir, forced), forced
		if !p.GID.IsValid() {
			return fmt.Errorf("has no GID at index %d", forced)
		}
		return nil
	}
	table, _ := fs.ReadDir(dir, "gids")
	for index := 0; index < min(len(table), 256) && !p.GID.Is4In6(); index++ {
		gid := gidAt(dir, index)
		routable := gid.IsValid() && !gid.IsLinkLocalUnicast() && attribute(dir, fmt.Sprint("gid_attrs/types/", index)) == "RoCE v2"
		if routable && (gid.Is4In6() || !p.GID.IsValid()) {
			p.GID, p.GIDIndex = gid, index
		}
	}
	if !p.GID.IsValid() {
		return errors.New("has no routable RoCE v2 GID: give its interface an address")
	}
	return nil
}

// gidAt returns an entry of a port's table of GIDs, which is invalid if the entry is empty.
func gidAt(dir fs.FS, index int) netip.Addr {
	gid, _ := netip.ParseAddr(attribute(dir, fmt.Sprint("gids/", index)))
	if gid.IsUnspecified() || gid == netip.MustParseAddr("fe80::") {
		return netip.Addr{}
	}
	return gid
}

// assign shares the fast ports out among the ranks of this host. Those come first, so the indices hold for all of ports.
func (c *Config) assign(claim topo.Claim, ports []Port) topo.Assignment {
	var adapters []topo.Adapter
	for _, p := range ports {
		if !p.Slow {
			adapters = append(adapters, topo.Adapter{Location: p.location, Name: p.Name, Up: p.isUp()})
		}
	}
	return c.System.hardware().Assign(claim, adapters)
}
