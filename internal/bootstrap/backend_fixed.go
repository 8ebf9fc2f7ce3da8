package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// fixedBackend is a host that all ranks were told. If they were told no port, they
// derive a few from the job's name: rank 0 takes the first that is free, and the others try them all.
type fixedBackend struct {
	client
	host    string
	literal netip.Addr // host as an address; zero if it is a name
	ports   []uint16
	route   wire.Route
}

func newFixedBackend(c client) *fixedBackend {
	b := &fixedBackend{client: c, host: c.place.Host, route: rendezvousRoute(hashOf(c.Job, c.place.JobAtHost))}
	if host, port, err := net.SplitHostPort(c.Rendezvous); err == nil {
		number, _ := strconv.ParseUint(port, 10, 16) // checked as a setting
		b.host, b.ports = host, []uint16{uint16(number)}
	} else {
		const first, count, tries = 20000, 9000, 4 // below the kernel's choices, and torchrun's
		for try := range tries {
			b.ports = append(b.ports, uint16(first+hashOf(c.Job, c.place.JobAtHost, strconv.Itoa(try))/2%count))
		}
	}
	if strings.EqualFold(b.host, "localhost") {
		b.host = "127.0.0.1"
	}
	b.literal, _ = netip.ParseAddr(b.host)
	return b
}

func (b *fixedBackend) String() string {
	if b.Rendezvous != "" {
		return "TUTTI_RENDEZVOUS, " + b.Rendezvous
	}
	return fmt.Sprintf("%s, which %s names for rank 0, on one of the ports %v (TUTTI_RENDEZVOUS would choose another)",
		b.host, b.place.Launcher, b.ports)
}

func (b *fixedBackend) Serve(ctx context.Context) (stop func(), err error) {
	// A name may stand for loopback here and for a real address elsewhere, and an address may be
	// translated on its way here. So rank 0 listens on all interfaces, unless it was given one of its own addresses.
	bound := ""
	if own, _ := socket.LocalAddresses(nil); b.literal.IsLoopback() || slices.Contains(own, b.literal) {
		bound = b.host
	}
	for i, number := range b.ports {
		var port *socket.Port
		port, err = socket.OpenAt("tcp", net.JoinHostPort(bound, strconv.Itoa(int(number))))
		switch {
		case err == nil:
			return b.serveOn(ctx, port, b.route), nil
		case !errors.Is(err, syscall.EADDRINUSE):
			return nil, err
		case i+1 < len(b.ports) && b.alreadyServed(ctx, b.dial): // with a server on the next port too, each could get the other's ranks
			return nil, errDuplicateServer
		}
	}
	return nil, fmt.Errorf("%s %w", anotherJob, err)
}

func (b *fixedBackend) Find(context.Context) (Rendezvous, error) {
	dial := func(ctx context.Context) (net.Conn, error) { return retry(ctx, b.client, b, b.dial) }
	return Rendezvous{Secret: b.Key(), Loopback: b.literal.IsLoopback(), Dial: dial}, nil
}

func (b *fixedBackend) dial(ctx context.Context) (net.Conn, error) {
	resolved, err := socket.Resolve(ctx, net.JoinHostPort(b.host, "0"))
	if err != nil {
		return nil, err
	}
	var addresses []netip.AddrPort
	for _, number := range b.ports {
		for _, address := range resolved {
			addresses = append(addresses, netip.AddrPortFrom(address.Addr(), number))
		}
	}
	return socket.Dial(ctx, addresses, socket.Target{Secret: b.Key(), Route: b.route, From: b.place.Rank})
}
