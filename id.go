package tutti

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// ID lets ranks find each other, once. It holds a secret, so whoever has it can
// take part: fmt, slog and JSON show only its first 8 bytes, which are random. Pass it
// between processes as its bytes or through [ID.MarshalText].
//
// fmt calls no method of an unexported field, and would print all its bytes. So
// in a struct that may be printed, keep an ID in an exported field.
type ID [128]byte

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
func NewID(opts ...Option) (ID, error) {
	values, err := load("NewID", nil, opts)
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

func (id ID) open() (inv invitation, addresses []netip.AddrPort, err error) {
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

// MarshalText returns the whole ID, secret included, in letters and digits that are safe in a URL.
func (id ID) MarshalText() ([]byte, error) {
	return base64.RawURLEncoding.AppendEncode(nil, id[:]), nil
}

// UnmarshalText reads what MarshalText wrote, with or without space around it.
func (id *ID) UnmarshalText(text []byte) error {
	trimmed := parse.Trim(string(text))
	if strings.HasPrefix(trimmed, shownPrefix) {
		return invalid("UnmarshalText", errors.New("this ID was printed or put in JSON, which leaves out its secret: send the result of ID.MarshalText, or the ID's bytes"))
	}
	raw, err := base64.RawURLEncoding.DecodeString(trimmed)
	if err != nil || len(raw) != len(id) {
		return invalid("UnmarshalText", errors.New("the text is not one that ID.MarshalText wrote"))
	}
	copy(id[:], raw)
	return nil
}

// MarshalJSON returns what String does, because slog logs a struct that holds an ID as JSON.
// To send an ID in JSON, put the result of [ID.MarshalText] in a string. Package json reads such a string into an ID.
func (id ID) MarshalJSON() ([]byte, error) {
	if id == (ID{}) { // it has no secret, and so can be read back
		text, _ := id.MarshalText() // cannot fail
		return json.Marshal(string(text))
	}
	return json.Marshal(id.String())
}

// shownPrefix begins an ID that is shown without its secret.
const shownPrefix = "tutti.ID("

// String identifies the ID without its secret.
func (id ID) String() string { return fmt.Sprintf("%s%x…)", shownPrefix, id[:8]) }

// Format prints what String returns, whatever the verb.
func (id ID) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte(id.String())) }

// LogValue logs what String returns.
func (id ID) LogValue() slog.Value { return slog.StringValue(id.String()) }
