package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"syscall"
)

// Range is the numbers that a port may have. The zero Range leaves it to the kernel.
type Range struct{ First, Last uint16 }

// shared holds the ports that Open has made, by their addresses and range.
var shared = struct {
	sync.Mutex
	ports map[string]*Port
}{ports: make(map[string]*Port)}

// Open returns this process's port on the given addresses, or on all if there are none.
func Open(addresses []netip.Addr, numbers Range) (*Port, error) {
	shared.Lock()
	defer shared.Unlock()
	key := fmt.Sprint(addresses, numbers)
	if p := shared.ports[key]; p != nil {
		p.users++
		return p, nil
	}
	listeners, err := listenInRange(addresses, numbers)
	if err != nil {
		return nil, err
	}
	p := serve(listeners...)
	p.key = key
	shared.ports[key] = p
	return p, nil
}

// OpenOwn is Open, for a port that nothing else in this process uses.
func OpenOwn(addresses []netip.Addr, numbers Range) (*Port, error) {
	listeners, err := listenInRange(addresses, numbers)
	if err != nil {
		return nil, err
	}
	return serve(listeners...), nil
}

// OpenAt returns a port of its own on a TCP address, or on a Unix one if network says so.
func OpenAt(network, address string) (*Port, error) {
	listener, err := Listen(network, address)
	if err != nil {
		return nil, err
	}
	return serve(listener), nil
}

// Number returns a TCP port's number.
func (p *Port) Number() uint16 { return number(p.listeners[0]) }

func number(listener net.Listener) uint16 { return listener.Addr().(*net.TCPAddr).AddrPort().Port() }

// Listen returns a plain listener, which a forked child does not keep.
func Listen(network, address string) (net.Listener, error) { return listen(network, address, mark) }

func listen(network, address string, control func(_, _ string, _ syscall.RawConn) error) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: control} // heartbeats take the place of keep-alives
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), network, address)
}

func listenInRange(addresses []netip.Addr, numbers Range) (listeners []net.Listener, err error) {
	attempts := int(numbers.Last-numbers.First) + 1
	if numbers.First == 0 {
		attempts = 16 // the kernel's choice for one address may be taken on another
	}
	for i := range attempts {
		listeners, err = listenOnAll(addresses, min(numbers.First+uint16(i), numbers.Last))
		if !errors.Is(err, syscall.EADDRINUSE) {
			return listeners, err
		}
	}
	return nil, fmt.Errorf("no free port from %d to %d: %w", numbers.First, numbers.Last, err)
}

// listenOnAll listens on one port number at every address. If that is 0, the kernel chooses it for the first.
func listenOnAll(addresses []netip.Addr, port uint16) (listeners []net.Listener, err error) {
	if len(addresses) == 0 {
		listener, err := listen("tcp", ":"+strconv.Itoa(int(port)), prepare)
		return []net.Listener{listener}, err
	}
	for i, address := range addresses {
		if slices.Contains(addresses[:i], address) {
			continue // two interfaces may have the same address
		}
		var listener net.Listener
		listener, err = listen("tcp", netip.AddrPortFrom(address, port).String(), prepare)
		switch {
		case err == nil:
			listeners = append(listeners, listener)
			port = number(listener)
		case errors.Is(err, syscall.EADDRNOTAVAIL): // a tentative IPv6 address; the others will do
		default:
			for _, listener := range listeners {
				_ = listener.Close()
			}
			return nil, err
		}
	}
	if len(listeners) == 0 {
		return nil, err
	}
	return listeners, nil
}
