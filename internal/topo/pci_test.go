package topo

import "testing"

func TestPCIAddressesAreSpelledAsInSysfsAndOrderedByNumber(t *testing.T) {
	var previous PCIAddress
	for _, c := range []struct{ text, want string }{
		{"0000:00:00.0", "0000:00:00.0"},
		{"0000:00:1f.7", "0000:00:1f.7"},
		{"0000:3B:00.0", "0000:3b:00.0"},
		{"00000000:DB:00.1", "0000:db:00.1"},
		{"ffff:00:00.0", "ffff:00:00.0"},
		{"10000:01:00.0", "10000:01:00.0"},
		{"ffffffff:ff:1f.7", "ffffffff:ff:1f.7"},
	} {
		got, err := ParsePCIAddress(c.text)
		if err != nil || got.String() != c.want || got <= previous {
			t.Errorf("%s: got %v, %v after %v", c.text, got, err, previous)
		}
		previous = got
	}
}

func TestOtherNamesInSysfsAreNotPCIAddresses(t *testing.T) {
	for _, text := range []string{
		"", "pci0000:00", "device:07", "virtio2", "1-1:1.0", "0000:00:20.0", "0000:00:00.8", "0000:100:00.0",
		"0000:00:01.0:pcie001", "0003:046D:C52B.0001", "0000:00:01.0 ",
	} {
		if got, err := ParsePCIAddress(text); err == nil || got != 0 {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}
