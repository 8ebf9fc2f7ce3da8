package topo

import (
	"fmt"
	"strings"
)

// PCIAddress is the address of a PCI function. Addresses compare as their domain, bus, device and function do.
// The zero value means that there is no address.
type PCIAddress uint64

const (
	// hasAddress is set in every address, so that 0000:00:00.0 differs from the zero value.
	hasAddress   PCIAddress = 1 << 63
	functionMask PCIAddress = 7
)

// NoSuchAddress stands for the address of a device that is known to exist, but not where.
const NoSuchAddress = ^PCIAddress(0)

// ParsePCIAddress reads an address such as 0000:3b:00.0, in either case. The domain may have up to 32 bits.
func ParsePCIAddress(text string) (PCIAddress, error) {
	var domain uint32
	var bus, device, function uint8
	_, err := fmt.Sscanf(text+"\n", "%x:%x:%x.%x\n", &domain, &bus, &device, &function)
	if err != nil || device > 31 || function > 7 || strings.ContainsAny(text, " \n") {
		return 0, fmt.Errorf("%q is not a PCI address", text)
	}
	return hasAddress | PCIAddress(domain)<<16 | PCIAddress(bus)<<8 | PCIAddress(device)<<3 | PCIAddress(function), nil
}

// String returns the address as sysfs spells it, or the empty string if there is none.
func (a PCIAddress) String() string {
	if a == 0 {
		return ""
	}
	return fmt.Sprintf("%04x:%02x:%02x.%x", uint32(a>>16), uint8(a>>8), uint8(a)>>3, uint8(a&functionMask))
}

// card returns what the functions of one card have in common, such as the two ports of a dual-port adapter.
func (a PCIAddress) card() PCIAddress { return a &^ functionMask }

// Location says where a device is attached.
type Location struct {
	Address PCIAddress
	// NUMANode is -1 if the kernel does not know it, as in many virtual machines.
	NUMANode int
	// LinkSpeed, in GT/s, and LinkWidth, in lanes, are the most that both the device and its slot support, or 0 if unknown.
	// They are not the link's present state, because an idle GPU slows its link down.
	LinkSpeed float64
	LinkWidth int

	hostBridge string       // the directory of the host bridge, or empty if sysfs does not show the device
	bridges    []PCIAddress // from the root port down to the device's slot
}
