package verbs

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"
)

func TestGIDsAreChosenFromSysfs(t *testing.T) {
	port := func(state, layer string, gids ...string) fstest.MapFS {
		files := map[string]string{"state": state, "link_layer": layer, "rate": "200 Gb/sec (4X HDR)", "lid": "0x1f"}
		for i, entry := range gids {
			files[fmt.Sprint("gids/", i)], files[fmt.Sprint("gid_attrs/types/", i)], _ = strings.Cut(entry, " ")
		}
		dir := fstest.MapFS{}
		for file, text := range files {
			dir[file] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
		return dir
	}
	const active = "4: ACTIVE"
	full := port(active, "Ethernet", "fe80::1 RoCE v2", ":: ", "::ffff:10.0.0.1 IB/RoCE v1", "2001:db8::1 RoCE v2", "", "::ffff:10.0.0.1 RoCE v2")
	for _, c := range []struct {
		dir    fstest.MapFS
		forced int
		want   string
	}{
		{full, -1, "GID 5"},
		{full, 0, "GID 0"},
		{full, 1, "no GID at index 1"},
		{port(active, "Ethernet", "fe80::2 RoCE v2", "2001:db8::2 RoCE v2", "2001:db8::3 RoCE v2"), -1, "GID 1"},
		{port(active, "Ethernet", "fe80::5 RoCE v2"), -1, "no routable"},
		{port(active, "InfiniBand", "fe80::3 IB/RoCE v1", "fe80::"), 1, "GID 0"},
		{port("1: DOWN", "Ethernet", "::ffff:10.0.0.4 RoCE v2"), -1, "is not active"},
		{port(active, "Unknown", "fe80::6"), -1, "neither InfiniBand nor RoCE"},
	} {
		var p Port
		err := p.describe(c.dir, c.forced)
		got := fmt.Sprint("GID ", p.GIDIndex)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) || err == nil && (p.Gbps != 200 || p.lid != 31) {
			t.Errorf("got %q and %+v, want %q", got, p, c.want)
		}
	}
}
