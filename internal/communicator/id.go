package communicator

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// ID leads to a rendezvous.
type ID = bootstrap.ID

// invitation is what an ID holds.
type invitation struct {
	Token   uint64
	Version uint16
	Port    uint16
	Members uint16 // of the communicator that is to grow, or 0
	Network uint64 // the maker's
	Key     wire.Key
	TLS     bool
	// Addresses are each a length, 4 or 16, and that many bytes. A zero length ends them.
	Addresses [81]byte
}

func (inv *invitation) secret() wire.Secret {
	secret := inv.Key.Secret()
	secret.TLS = inv.TLS
	return secret
}

// NewID makes an ID for [Init]. This process, which need not be a rank, then
// serves the ranks' first meeting in the background. It may exit once any rank's
// Init has returned. An ID that no rank uses expires.
func NewID(options CreateOptions) (ID, error) {
	values, err := options.load("NewID", nil)
	if err != nil {
		return ID{}, err
	}
	id, _, err := invite(values, 0, false)
	if err != nil {
		return ID{}, fmt.Errorf("tutti: NewID: %w", err)
	}
	return id, nil
}

// invite starts a rendezvous, and returns its ID.
func invite(values *settings.Values, members int, loopback bool) (id ID, server *bootstrap.Server, err error) {
	listening, err := listen(values, loopback)
	if err != nil {
		return id, nil, err
	}
	inv := invitation{
		Token: wire.Random(), Version: wire.Version, Port: listening.addresses[0].Port(),
		Members: uint16(members), Network: thisNetwork(),
	}
	_, _ = rand.Read(inv.Key[:]) // cannot fail
	inv.TLS = values.TLS
	inv.setAddresses(listening.addresses)

	route := wire.Route{Token: inv.Token, Purpose: wire.Rendezvous}
	server = bootstrap.NewServer(values.IDLifetime, func() {
		listening.Unhandle(route)
		listening.Close()
	})
	listening.Handle(route, inv.secret(), server.Serve)
	_, err = binary.Encode(id[:], binary.LittleEndian, inv)
	return id, server, err
}

// setAddresses keeps the best addresses that fit, with both families among them.
func (inv *invitation) setAddresses(addresses []netip.AddrPort) {
	var chosen []int
	room := len(inv.Addresses)
	choose := func(i int) {
		if i >= 0 && !slices.Contains(chosen, i) && room > addresses[i].Addr().BitLen()/8 {
			chosen, room = append(chosen, i), room-1-addresses[i].Addr().BitLen()/8
		}
	}
	choose(slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr().Is4() }))
	choose(slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr().Is6() }))
	for i := range addresses {
		choose(i)
	}
	slices.Sort(chosen)
	packed := inv.Addresses[:0]
	for _, i := range chosen {
		raw := addresses[i].Addr().AsSlice()
		packed = append(append(packed, byte(len(raw))), raw...)
	}
}

func OpenID(id ID) (inv invitation, addresses []netip.AddrPort, err error) {
	_, _ = binary.Decode(id[:], binary.LittleEndian, &inv) // the sizes are equal
	for rest := inv.Addresses[:]; len(rest) > 0 && int(rest[0]) < len(rest); rest = rest[1+rest[0]:] {
		address, ok := netip.AddrFromSlice(rest[1:][:rest[0]])
		if !ok {
			break
		}
		addresses = append(addresses, netip.AddrPortFrom(address, inv.Port))
	}
	switch {
	case len(addresses) == 0 || inv.Port == 0:
		err = errors.New("the ID is not one that NewID or GrowID made")
	case inv.Version != wire.Version:
		err = fmt.Errorf("the ID's maker does not fit: %w", wire.IncompatibleError{Theirs: inv.Version})
	}
	return inv, addresses, err
}
