package bootstrap

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// ID leads to a rendezvous, and holds its secret. tutti.ID and ncclUniqueId have the same bytes.
type ID [128]byte

// idLayout is the fields of an ID, in the order of its bytes.
type idLayout struct {
	Token   uint64 // is random and no secret; it names the rendezvous on its maker's port
	Version uint16
	Port    uint16
	Members uint16 // the size of the communicator that is to grow, or 0
	Network uint64 // identifies the maker's network namespace
	Key     wire.Key
	TLS     bool
	// Addresses are each a length, 4 or 16, and that many bytes. A zero length ends them.
	Addresses [81]byte
}

// NewID starts a rendezvous in this process, and returns its ID. members is the size of the
// communicator that is to grow, or 0. loopback says that all ranks are on this machine.
func NewID(values *settings.Values, members int, loopback bool) (id ID, server *Server, err error) {
	listener, err := Listen(values, loopback)
	if err != nil {
		return id, nil, err
	}
	layout := idLayout{
		Token: wire.Random(), Version: wire.Version, Port: listener.Addresses[0].Port(),
		Members: uint16(members), Network: thisNetwork(), TLS: values.TLS,
	}
	_, _ = rand.Read(layout.Key[:]) // cannot fail
	layout.setAddresses(listener.Addresses)
	server = serveOn(listener.Port, rendezvousRoute(layout.Token), layout.secret(), values.IDLifetime)
	_, err = binary.Encode(id[:], binary.LittleEndian, layout)
	return id, server, err
}

func rendezvousRoute(token uint64) wire.Route {
	return wire.Route{Token: token, Purpose: wire.Rendezvous}
}

func (l *idLayout) secret() wire.Secret {
	secret := l.Key.Secret()
	secret.TLS = l.TLS
	return secret
}

// setAddresses keeps the best addresses that fit, with both IPv4 and IPv6 among them.
func (l *idLayout) setAddresses(addresses []netip.AddrPort) {
	var chosen []int
	room := len(l.Addresses)
	choose := func(i int) {
		if i < 0 || slices.Contains(chosen, i) {
			return
		}
		if size := 1 + addresses[i].Addr().BitLen()/8; size <= room {
			chosen = append(chosen, i)
			room -= size
		}
	}
	choose(slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr().Is4() }))
	choose(slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr().Is6() }))
	for i := range addresses {
		choose(i)
	}
	slices.Sort(chosen)
	packed := l.Addresses[:0]
	for _, i := range chosen {
		raw := addresses[i].Addr().AsSlice()
		packed = append(append(packed, byte(len(raw))), raw...)
	}
}

func (id ID) layout() (l idLayout) {
	_, _ = binary.Decode(id[:], binary.LittleEndian, &l) // the sizes are equal
	return l
}

// Token returns the random number that tells the ID from others. It is no secret.
func (id ID) Token() uint64 { return id.layout().Token }

// Members returns the size of the communicator that the ID is to grow, or 0 if the ID is for Init.
func (id ID) Members() int { return int(id.layout().Members) }

// Addresses returns where the ID's maker listens.
func (id ID) Addresses() (addresses []netip.AddrPort) {
	l := id.layout()
	for rest := l.Addresses[:]; len(rest) > 0 && int(rest[0]) < len(rest); rest = rest[1+rest[0]:] {
		address, ok := netip.AddrFromSlice(rest[1:][:rest[0]])
		if !ok {
			break
		}
		addresses = append(addresses, netip.AddrPortFrom(address, l.Port))
	}
	return addresses
}

// Check returns an error unless the bytes are an ID of this wire version.
func (id ID) Check() error {
	switch l := id.layout(); {
	case len(id.Addresses()) == 0 || l.Port == 0:
		return errors.New("the ID is not one that NewID or GrowID made")
	case l.Version != wire.Version:
		return fmt.Errorf("the ID's maker does not fit: %w", wire.IncompatibleError{Theirs: l.Version})
	}
	return nil
}

// Rendezvous returns a rank's way to the rendezvous of an ID that has passed Check.
func (id ID) Rendezvous(values *settings.Values, rank int) Rendezvous {
	l, addresses := id.layout(), id.Addresses()
	target := socket.Target{Secret: l.secret(), Route: rendezvousRoute(l.Token), From: rank, Retry: values.Retry()}
	dial := func(ctx context.Context) (net.Conn, error) {
		// The maker listened before the ID existed, so a refusal is final. It may be paused, though.
		ctx, cancel := context.WithTimeout(ctx, values.Silence+values.Suspicion())
		defer cancel()
		warning := time.AfterFunc(values.Suspicion(), func() {
			if values.Silence > values.Suspicion() {
				values.Log.Warn("tutti: the maker of the ID does not answer: it is paused or out of reach",
					"rank", rank, "addresses", addresses, "fails_after", values.Silence)
			}
		})
		defer warning.Stop()
		own, _ := socket.LocalAddresses(nil) // it only improves the order
		ordered := socket.Locality{Own: own}.Order(addresses, l.Network == thisNetwork())
		conn, err := socket.Retry(ctx, func() (net.Conn, error) { return socket.Dial(ctx, ordered, target) })
		if socket.Refused(err) {
			err = fmt.Errorf("the ID has been used or has expired, or its maker has exited: %w", err)
		}
		return conn, err
	}
	loopback := !slices.ContainsFunc(addresses, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() })
	return Rendezvous{Secret: l.secret(), Loopback: loopback, Dial: dial}
}

// RedactedIDPrefix begins an ID that is shown without its secret.
const RedactedIDPrefix = "tutti.ID("

// String identifies the ID without its secret.
func (id ID) String() string { return fmt.Sprintf("%s%x…)", RedactedIDPrefix, id[:8]) }

// Format prints what String returns, whatever the verb.
func (id ID) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte(id.String())) }
