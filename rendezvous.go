package tutti

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/tutti-ccl/tutti/internal/control"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// fixedRendezvous is a rendezvous at an address that all ranks were told.
type fixedRendezvous struct {
	*settings.Values
	host    string
	literal netip.Addr // the host, unless it is a name
	port    uint16
	target  port.Target
}

func newFixedRendezvous(values *settings.Values) *fixedRendezvous {
	host, number, _ := net.SplitHostPort(values.Rendezvous) // checked as a setting
	n, _ := strconv.ParseUint(number, 10, 16)
	if host == "localhost" {
		host = "127.0.0.1"
	}
	at := &fixedRendezvous{Values: values, host: host, port: uint16(n)}
	at.literal, _ = netip.ParseAddr(host)
	at.target = port.Target{Secret: wire.SecretOf(values.Secret), Route: wire.Route{Purpose: wire.Rendezvous}, From: values.Rank}
	return at
}

func (at *fixedRendezvous) serve(ctx context.Context) (stop func(), err error) {
	// A name may stand for loopback here and for a real address elsewhere, and an
	// address may be translated on its way here. So all but our own mean any.
	address := ":" + strconv.Itoa(int(at.port))
	if own, _ := port.LocalAddresses(nil); at.literal.IsLoopback() || slices.Contains(own, at.literal) {
		address = netip.AddrPortFrom(at.literal, at.port).String()
	}
	listening, err := port.OpenAt("tcp", address)
	if err != nil {
		return nil, err
	}
	server := control.NewServer(at.IDLifetime, listening.Close)
	listening.Handle(at.target.Route, at.target.Secret, server.Serve)
	return func() {
		if !server.Decided() || ctx.Err() != nil {
			server.Close()
		}
		<-server.Done()
	}, nil
}

func (at *fixedRendezvous) dial(ctx context.Context) (net.Conn, error) {
	const warnAfter = 10 * time.Second
	began, warned := time.Now(), false
	var telling error
	for pause := time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		conn, err := at.dialOnce(ctx)
		if err == nil || errors.As(err, new(wire.VersionError)) {
			return conn, err
		}
		if telling == nil || ctx.Err() == nil {
			telling = err
		}
		if !warned && time.Since(began) > warnAfter {
			warned = true
			at.Log.Warn("tutti: still waiting for rank 0", "rank", at.Rank, "rendezvous", at.Rendezvous, "error", err)
		}
		if !port.Pause(ctx, pause) {
			return nil, fmt.Errorf("%w: %w", &WaitError{Absent: []int{0}, Err: ctx.Err()}, telling)
		}
	}
}

func (at *fixedRendezvous) dialOnce(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*at.Silence)
	defer cancel()
	addresses, err := port.Resolve(ctx, net.JoinHostPort(at.host, strconv.Itoa(int(at.port))))
	if err != nil {
		return nil, err
	}
	return port.Dial(ctx, addresses, at.target)
}
