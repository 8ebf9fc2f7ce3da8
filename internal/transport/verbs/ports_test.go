package verbs

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

func TestPortsAndGIDsAreChosenFromSysfs(t *testing.T) {
	sysfs := fstest.MapFS{}
	var devices []*device
	add := func(name, state, layer string, gids ...string) {
		devices = append(devices, &device{name: name})
		files := map[string]string{"state": state, "link_layer": layer, "rate": "200 Gb/sec (4X HDR)", "lid": "0x1f"}
		for i, entry := range gids {
			files[fmt.Sprint("gids/", i)], files[fmt.Sprint("gid_attrs/types/", i)], _ = strings.Cut(entry, " ")
		}
		for file, text := range files {
			sysfs[name+"/ports/1/"+file] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
	}
	add("a", "4: ACTIVE", "Ethernet", "fe80::1 RoCE v2", ":: ", "::ffff:10.0.0.1 IB/RoCE v1", "2001:db8::1 RoCE v2", "", "::ffff:10.0.0.1 RoCE v2")
	add("b", "4: ACTIVE", "Ethernet", "fe80::2 RoCE v2", "2001:db8::2 RoCE v2")
	add("c", "4: ACTIVE", "InfiniBand", "fe80::3 IB/RoCE v1", "fe80::")
	add("d", "1: DOWN", "Ethernet", "::ffff:10.0.0.4 RoCE v2")
	add("e", "4: ACTIVE", "Ethernet", "fe80::5 RoCE v2")
	for want, choice := range map[string]Choice{
		"a:1/5 b:1/1 c:1/0":   {GID: -1},
		"a:1/0 e:1/0":         {Devices: []string{"e:1", "a", "b:2"}},
		"is not active":       {Devices: []string{"d"}, GID: -1},
		"no routable":         {Devices: []string{"e"}, GID: -1},
		"no GID at index 1":   {Devices: []string{"a", "c"}, GID: 1},
		"names none of [a:1 ": {Devices: []string{"z"}},
	} {
		ports, err := choice.portsIn(sysfs, devices)
		var got []string
		for _, p := range ports {
			got = append(got, fmt.Sprint(p.Name, "/", p.GIDIndex))
			if p.Gbps != 200 || p.lid != 31 {
				t.Errorf("got %+v", p)
			}
		}
		if strings.Join(got, " ") != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%+v: got %v, %v, want %q", choice, got, err, want)
		}
	}
}

func TestRailsPairBySubnet(t *testing.T) {
	var theirs []address
	var ports []Port
	for _, ip := range []string{"10.0.1.7", "10.0.9.7", "10.0.0.7"} {
		theirs = append(theirs, address{Ethernet: true, GID: netip.MustParseAddr(ip).As16()})
	}
	for _, ip := range []string{"::ffff:10.0.0.1", "::ffff:10.0.1.1", "2001:db8::1"} {
		ports = append(ports, Port{Ethernet: true, GID: netip.MustParseAddr(ip)})
	}
	if got := pair(theirs, ports); !slices.Equal(got, []int{1, -1, 0}) {
		t.Errorf("got %v", got)
	}
	// On InfiniBand only the names tell, and here the peer's first port is down.
	if got := pair([]address{{Name: "ib1:1"}}, []Port{{Name: "ib0:1"}, {Name: "ib1:1"}}); got[0] != 1 {
		t.Errorf("got %v", got)
	}
}

func TestLargeWritesAreStripedBySpeed(t *testing.T) {
	s := new(Stream)
	for _, gbps := range [][2]int{{400, 100}, {300, 300}} {
		s.rails = append(s.rails, &rail{own: address{Gbps: gbps[0]}, theirs: address{Gbps: gbps[1]}})
	}
	counts := make(map[*rail]int)
	for range 400 {
		counts[s.choose(128<<10)]++
	}
	if slow := counts[s.rails[0]]; slow < 99 || slow > 101 || s.choose(100) != s.rails[0] {
		t.Errorf("the slower rail took %d of 400 writes", slow)
	}
}

func TestWritesAndCreditsMayOvertakeEachOther(t *testing.T) {
	const start = 1<<32 - 40 // where every counter wraps
	s := &Stream{incoming: make([]byte, 128), arrived: start, read: start, granted: start, sent: start + 100, taken: start}
	for _, write := range []struct{ offset, length, arrived int }{{0, 30, 0}, {108, 20, 0}, {88, 20, 70}, {30, 5, 75}} {
		if err := s.onArrival(uint32(write.offset), write.length); err != nil || s.arrived != start+uint64(write.arrived) {
			t.Errorf("after %+v: %v, and %d have arrived", write, err, s.arrived-start)
		}
	}
	if s.onArrival(80, 9) == nil || s.onArrival(127, 2) == nil {
		t.Error("a write over unread data, or past the end, was taken")
	}
	for _, credit := range [][2]uint64{{64, 64}, {32, 64}, {100, 100}} {
		if err := s.onArrival(creditMark|uint32(start+credit[0]), 0); err != nil || s.taken != start+credit[1] {
			t.Errorf("after credit %d: %v, and %d are taken", credit[0], err, s.taken-start)
		}
	}
}
