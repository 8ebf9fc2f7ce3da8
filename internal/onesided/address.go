package onesided

import (
	"cmp"
	"context"
	"errors"
	"hash/fnv"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// An agent cannot know at which of its host's IP addresses a peer can reach it. So its address lists
// them all in place of one host, as in "172.17.0.1,192.0.2.7:7000", and a peer tries them in turn.

// maxAddress is the longest address that lets any handle fit in the 640 bytes of C's tuttiHandle_t.
const maxAddress = 136

// splitAddress splits an address into its list of hosts, which may be empty, and its port.
func splitAddress(address string) (hosts []string, port uint16, err error) {
	list, text, err := net.SplitHostPort(address)
	number, bad := strconv.ParseUint(text, 10, 16)
	if err != nil || bad != nil {
		return nil, 0, invalid("want host:port, with an IPv6 address in brackets")
	}
	return strings.Fields(strings.ReplaceAll(list, ",", " ")), uint16(number), nil
}

// joinAddress returns an agent's address, given its IP addresses with the best first.
func joinAddress(ips []netip.Addr, number uint16) string {
	listed := slices.DeleteFunc(slices.Clone(ips), netip.Addr.IsLoopback) // the others serve this host too
	if len(listed) == 0 {
		listed = ips[:1]
	}
	var hosts []string
	address := ""
	for _, ip := range listed {
		if slices.Contains(hosts, ip.String()) {
			continue
		}
		hosts = append(hosts, ip.String())
		longer := net.JoinHostPort(strings.Join(hosts, ","), strconv.Itoa(int(number)))
		if len(longer) > maxAddress {
			break
		}
		address = longer
	}
	return address
}

// bridgesLast sorts the addresses of this host's bridges behind the others, so that they are the first to be left out of
// an address that is too long. The very first keeps its place, since it has the default route if there is one.
func bridgesLast(ips []netip.Addr) []netip.Addr {
	if len(ips) <= 2 {
		return ips
	}
	ofBridges := bridgeAddresses()
	sorted := []netip.Addr{ips[0]}
	var behind []netip.Addr
	for _, ip := range ips[1:] {
		if slices.Contains(ofBridges, ip) {
			behind = append(behind, ip)
		} else {
			sorted = append(sorted, ip)
		}
	}
	return append(sorted, behind...)
}

// bridgeAddresses returns the addresses of this host's bridges. An interface that cannot be queried counts as no bridge.
func bridgeAddresses() []netip.Addr {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	interfaces, _ := net.Interfaces()
	var bridges []string
	for _, i := range interfaces {
		info, err := unix.IoctlGetEthtoolDrvinfo(fd, i.Name)
		if err == nil && unix.ByteSliceToString(info.Driver[:]) == "bridge" {
			bridges = append(bridges, i.Name)
		}
	}
	if len(bridges) == 0 {
		return nil
	}
	ips, _ := socket.LocalAddresses(bridges)
	return ips
}

// parseAddress undoes joinAddress.
func parseAddress(address string) (at []netip.AddrPort, err error) {
	hosts, number, err := splitAddress(address)
	if err != nil || len(hosts) == 0 {
		return nil, cmp.Or(err, errIncomplete)
	}
	for _, host := range hosts {
		ip, err := netip.ParseAddr(host)
		if err != nil {
			return nil, err
		}
		at = append(at, netip.AddrPortFrom(ip, number))
	}
	return at, nil
}

var errIncomplete = invalid("the address needs a host and a port")

// resolve returns the IP addresses of some hosts, which may be names.
func resolve(ctx context.Context, hosts []string) (ips []netip.Addr, err error) {
	for _, host := range hosts {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return nil, err
		}
		for _, ip := range found {
			ips = append(ips, ip.Unmap())
		}
	}
	return ips, nil
}

// setupRoute leads to whichever agent listens on a port.
var setupRoute = wire.Route{Purpose: wire.Agent}

// routeTo leads only to the agent that has exactly this address.
func routeTo(address string) wire.Route {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(address)) // cannot fail
	return wire.Route{Purpose: wire.Agent, Token: hash.Sum64()}
}

// candidates returns what to dial to reach the agent at an address, in the order in which to try it.
//
// A listed IP address that this host has too, such as that of a container bridge, may lead to a local agent
// that has the same port and secret. So it is tried last, and only the agent with the whole address may answer there.
func (a *Agent) candidates(ctx context.Context, address string) ([]socket.Candidate, error) {
	hosts, number, err := splitAddress(address)
	if err != nil {
		return nil, err
	}
	ips, err := resolve(ctx, hosts)
	if err != nil {
		return nil, err
	}
	var own []netip.Addr
	if len(hosts) > 1 {
		own, _ = socket.LocalAddresses(nil) // a host that has none shares none
	}
	var candidates, local []socket.Candidate
	for _, ip := range ips {
		candidate := a.candidate(netip.AddrPortFrom(ip, number))
		if slices.Contains(own, ip) {
			candidate.Route = routeTo(address)
			local = append(local, candidate)
		} else {
			candidates = append(candidates, candidate)
		}
	}
	return append(candidates, local...), nil
}

func (a *Agent) candidate(at netip.AddrPort) socket.Candidate {
	target := socket.Target{Secret: a.secret, Route: setupRoute, Retry: a.values.Retry()}
	return socket.Candidate{Address: at, Target: target}
}

// withoutUnroutable drops from a failed dial the addresses to which this host has no route, if all the
// others refused. Trying those again would not help, and the refusals say that no agent is there.
func withoutUnroutable(err error) error {
	attempts, _ := errors.AsType[socket.DialError](err)
	routed := slices.DeleteFunc(slices.Clone(attempts), func(attempt socket.Attempt) bool {
		return errors.Is(attempt.Err, syscall.ENETUNREACH) || errors.Is(attempt.Err, syscall.EADDRNOTAVAIL)
	})
	if len(routed) > 0 && socket.Refused(routed) {
		return routed
	}
	return err
}

// dialBackAddresses returns where to dial an agent that has dialed this one, given the addresses that it has told and the IP
// address that its connection came from.
func dialBackAddresses(told []netip.AddrPort, from netip.Addr) []netip.AddrPort {
	seen := netip.AddrPortFrom(from, told[0].Port())
	if slices.Contains(told, seen) {
		return []netip.AddrPort{seen}
	}
	own, _ := socket.LocalAddresses(nil) // a host that has none shares none
	return append(socket.Locality{Own: own}.Order(told, false), seen)
}
