package socket

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// LocalAddresses returns the addresses of the named interfaces, in that order.
// With no names it returns those of every interface that is up: first any with
// a default route, and loopback last. Link-local IPv6 addresses are left out,
// since they mean nothing to another host without its own zone.
func LocalAddresses(names []string) ([]netip.Addr, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	interfaces = slices.DeleteFunc(interfaces, func(i net.Interface) bool { return i.Flags&net.FlagUp == 0 })
	var up []string
	for _, i := range interfaces {
		up = append(up, i.Name)
	}
	preferred := names
	if len(names) == 0 {
		preferred = defaultRouteInterfaces()
	}
	place := func(i net.Interface) int {
		if at := slices.Index(preferred, i.Name); at >= 0 {
			return at
		}
		return len(preferred) + int(i.Flags&net.FlagLoopback)
	}
	slices.SortStableFunc(interfaces, func(a, b net.Interface) int { return cmp.Compare(place(a), place(b)) })

	var addresses []netip.Addr
	for _, i := range interfaces {
		if len(names) > 0 && !slices.Contains(names, i.Name) {
			continue
		}
		assigned, err := i.Addrs()
		if OutOfDescriptors(err) { // other errors do not count, since an interface may vanish at any time
			return nil, fmt.Errorf("list the addresses of %s: %w", i.Name, err)
		}
		for _, a := range assigned {
			prefix, err := netip.ParsePrefix(a.String())
			if err == nil && (prefix.Addr().Is4() || !prefix.Addr().IsLinkLocalUnicast()) {
				addresses = append(addresses, prefix.Addr())
			}
		}
	}
	if len(addresses) == 0 {
		return nil, fmt.Errorf("no usable address on the interfaces %v; those that are up are %v", names, up)
	}
	return addresses, nil
}

// Resolve returns the addresses that a host:port stands for.
func Resolve(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, number, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	n, err := strconv.ParseUint(number, 10, 16)
	if err != nil {
		return nil, err
	}
	resolved, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	addresses := make([]netip.AddrPort, len(resolved))
	for i, address := range resolved {
		addresses[i] = netip.AddrPortFrom(address.Unmap(), uint16(n))
	}
	return addresses, err
}

func defaultRouteInterfaces() (names []string) {
	table, _ := os.ReadFile("/proc/net/route")
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) > 7 && f[1] == "00000000" && f[7] == "00000000" {
			names = append(names, f[0])
		}
	}
	table, _ = os.ReadFile("/proc/net/ipv6_route")
	for line := range strings.Lines(string(table)) {
		if f := strings.Fields(line); len(f) == 10 && f[1] == "00" && f[9] != "lo" {
			names = append(names, f[9])
		}
	}
	return names
}

// Locality is what a process knows that bears on which of a peer's addresses to try first.
type Locality struct {
	Own     []netip.Addr
	Reached netip.Addr // an address that has worked: the rendezvous's
}

// Order sorts a peer's addresses, given in its order of preference, into the
// order in which to try them. Near says that it shares this network namespace.
func (v Locality) Order(addresses []netip.AddrPort, near bool) []netip.AddrPort {
	place := func(a netip.AddrPort) int {
		switch {
		case near && a.Addr().IsLoopback(), !near && a.Addr() == v.Reached && !slices.Contains(v.Own, a.Addr()):
			return 0
		case !near && (a.Addr().IsLoopback() || slices.Contains(v.Own, a.Addr())):
			return 2 // leads back here, like the bridge that every host has
		}
		return 1
	}
	ordered := slices.Clone(addresses)
	slices.SortStableFunc(ordered, func(a, b netip.AddrPort) int { return cmp.Compare(place(a), place(b)) })
	return ordered
}
