package bootstrap

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
)

// Listener is one use of this process's port, which Close gives up.
type Listener struct {
	*socket.Port
	Addresses []netip.AddrPort // at which peers may reach the port, the best first; never empty
}

// Listen opens the port that the settings ask for. loopback says that all peers are on this machine.
func Listen(values *settings.Values, loopback bool) (*Listener, error) {
	local, err := socket.LocalAddresses(values.Interfaces)
	if socket.OutOfDescriptors(err) {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", failure.ErrInvalidArgument, settings.Interfaces.Variable, err)
	}
	var bound []netip.Addr // nil stands for all interfaces
	switch {
	case len(values.Interfaces) > 0:
		bound = local
	case loopback:
		local = slices.DeleteFunc(local, func(a netip.Addr) bool { return !a.IsLoopback() })
		bound = local
	}
	if len(local) == 0 {
		return nil, fmt.Errorf("%w: the rendezvous is on loopback, which is down", failure.ErrInvalidUsage)
	}
	port, err := socket.Open(bound, values.Ports)
	if err != nil {
		return nil, err
	}
	l := &Listener{Port: port}
	if advertised := values.Advertised; advertised.IsValid() {
		l.Addresses = []netip.AddrPort{netip.AddrPortFrom(advertised.Addr(), cmp.Or(advertised.Port(), port.Number()))}
		return l, nil
	}
	firstLoopback := slices.IndexFunc(local, netip.Addr.IsLoopback) // one is enough
	for i, address := range local {
		if !address.IsLoopback() || i == firstLoopback {
			l.Addresses = append(l.Addresses, netip.AddrPortFrom(address, port.Number()))
		}
	}
	return l, nil
}
