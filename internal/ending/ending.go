// Package ending is how "tutti run" tells a newcomer that its elastic job is over. Once a rank has exited with
// success, the launcher listens at the address where that rank took join requests (its door). A newcomer that
// finds no member asks there.
//
// The handshake proves the job's name and not its secret, which the launcher may not know.
// The package imports only socket and wire, and keeps no state: each question is answered on a goroutine of the port's.
package ending

import (
	"context"
	"io"
	"net"
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var route = wire.Route{Purpose: wire.Presence}

func keyOf(job string) wire.Secret { return wire.SecretOf("the end of " + job) }

// Announce says at an address that a job is over, until the port is closed. It calls asked before each answer.
func Announce(address, job string, asked func()) (*socket.Port, error) {
	listening, err := socket.OpenAt("tcp", address)
	if err != nil {
		return nil, err
	}
	listening.Handle(route, keyOf(job), func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		asked()
		_, _ = conn.Write([]byte{1}) // a newcomer that misses it asks again
	})
	return listening, nil
}

// IsAnnounced reports whether any of the addresses says that the job is over.
func IsAnnounced(ctx context.Context, addresses []netip.AddrPort, job string) bool {
	conn, err := socket.Dial(ctx, addresses, socket.Target{Secret: keyOf(job), Route: route})
	if err != nil {
		return false
	}
	defer conn.Close()
	err = socket.WithContext(ctx, conn, func() error {
		_, err := io.ReadFull(conn, make([]byte, 1))
		return err
	})
	return err == nil
}
