package communicator

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// listener is this process's port, and how peers reach it.
type listener struct {
	*socket.Port
	addresses []netip.AddrPort
}

// listen opens the port that the settings ask for. Loopback says that all peers are on this machine.
func listen(values *settings.Values, loopback bool) (*listener, error) {
	local, err := socket.LocalAddresses(values.Interfaces)
	if socket.OutOfDescriptors(err) {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", failure.ErrInvalidArgument, settings.Interfaces.Variable, err)
	}
	bound := local
	if len(values.Interfaces) == 0 {
		if bound = nil; loopback {
			local = slices.DeleteFunc(local, func(a netip.Addr) bool { return !a.IsLoopback() })
			bound = local
		}
	}
	if len(local) == 0 {
		return nil, fmt.Errorf("%w: the rendezvous is on loopback, which is down", failure.ErrInvalidUsage)
	}
	opened, err := socket.Open(bound, values.Ports)
	if err != nil {
		return nil, err
	}
	l := &listener{Port: opened}
	if advertised := values.Advertised; advertised.IsValid() {
		l.addresses = []netip.AddrPort{netip.AddrPortFrom(advertised.Addr(), cmp.Or(advertised.Port(), opened.Number()))}
		return l, nil
	}
	for i, address := range local {
		if !address.IsLoopback() || i == slices.IndexFunc(local, netip.Addr.IsLoopback) {
			l.addresses = append(l.addresses, netip.AddrPortFrom(address, opened.Number()))
		}
	}
	return l, nil
}

// preferring moves an address to the front.
func preferring(preferred netip.Addr, addresses []netip.AddrPort) []netip.AddrPort {
	if i := slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr() == preferred }); i > 0 {
		return slices.Concat(addresses[i:i+1], addresses[:i], addresses[i+1:])
	}
	return addresses
}

// newCard describes this process. Earlier is its card in the parent, or nil.
func newCard(values *settings.Values, addresses []netip.AddrPort, earlier *topo.PeerInfo) topo.PeerInfo {
	hostname, _ := os.Hostname() // a label, never an address
	card := topo.PeerInfo{
		Token: wire.Random(), Incarnation: wire.Self, Name: cmp.Or(values.HostID, hostname, "an unnamed host"), Addresses: addresses,
		Machine: hashOf(sys.BootID()), Network: thisNetwork(), Cores: sys.Affinity().Bytes(),
		Silence: values.Silence, SilenceIsSet: values.SilenceIsSet, Repairable: values.Repairable,
		Strict: values.Strict, Reproducible: values.Reproducible, SingleCopy: values.SingleCopy,
		Algorithm: values.Algorithm, ChunkSize: values.ChunkSize,
	}
	if earlier == nil {
		card.Quota, card.QuotaGroup = sys.Quota()
	} else { // reading the cgroups again would show in the time of a repair
		card.Quota, card.QuotaGroup = earlier.Quota, earlier.QuotaGroup
	}
	card.Transports, card.Missing = detectTransports(values)
	if values.Device != nil && values.IPC && values.Transports.Has(kind.Shm) {
		card.GPU = values.Device.(*gpu.Device).Card(values.Log)
	}
	if values.Transports.Has(kind.Shm) {
		card.Host = hashOf(sys.BootID(), sys.Namespace("net"), values.HostID)
	}
	return card
}

func thisNetwork() uint64 { return hashOf(sys.BootID(), sys.Namespace("net")) }

// hashOf condenses what identifies a machine or a part of it. It is never 0.
func hashOf(parts ...string) uint64 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return binary.LittleEndian.Uint64(sum[:]) | 1
}
