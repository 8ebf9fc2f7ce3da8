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

