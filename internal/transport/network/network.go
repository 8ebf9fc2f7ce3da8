// Package network assembles the transports between hosts from the settings. It finds those that this process can use,
// and makes a rank's links over them, wrapped for fault injection if the settings have rules.
// Communicators and transfer agents both come here, so neither knows any particular transport.
//
// To add a transport between hosts, implement transport.Provider in a package of its own, name it in package kind,
// and give it a row in this package's table.
//
// The package imports settings, inject, link and every provider. It has no state.
package network

import (
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// row says how to find and configure a transport that runs beside TCP.
type row struct {
	// detect says why this process cannot use the transport, or returns nil. It is enough that the hardware
	// is there, since a port that is down may come up. With verify set, the transport must work now.
	detect func(values *settings.Values, verify bool) error
	// provider returns one rank's provider. It opens nothing yet.
	provider func(values *settings.Values, p parameters) transport.Provider
}

// parameters are what a provider may need beyond the settings.
type parameters struct {
	bufferSize int           // the bytes that each stream may take for each direction
	probeLimit time.Duration // how long the test of a new stream may take
	faults     inject.Site
}

var table = map[kind.Kind]row{
	kind.RDMA: {
		detect: func(values *settings.Values, verify bool) error {
			if err := RDMAPorts(values).Present(); err != nil || !verify {
				return err
			}
			return RDMAPorts(values).Usable()
		},
		provider: func(values *settings.Values, p parameters) transport.Provider {
			return &verbs.Provider{Choice: RDMAPorts(values), RingSize: p.bufferSize, ProbeLimit: p.probeLimit, Wrap: p.faults.Verbs()}
		},
	},
}

// RDMAPorts returns the settings' choice of RDMA ports.
func RDMAPorts(values *settings.Values) verbs.Choice {
	return verbs.Choice{Devices: values.RDMADevices, GID: values.RDMAGID}
}

// Detect returns the transports between hosts that the settings allow and this process has,
// and why it lacks any others that they allow. With verify set, a transport counts only if it works now.
func Detect(values *settings.Values, verify bool) (available kind.Set, missing []kind.Missing) {
	available = values.Transports.Without(kind.Shm)
	for _, k := range available.Bypasses().Kinds() {
		if err := table[k].detect(values, verify); err != nil {
			available = available.Without(k)
			missing = append(missing, kind.Missing{Kind: k, Reason: err.Error()})
		}
	}
	return available, missing
}

// Register pins memory for one-sided reads, with the best of the available transports that can do them.
// It returns nil and no error if none can.
func Register(values *settings.Values, available kind.Set, bytes []byte) (transport.Registration, error) {
	for _, k := range available.Bypasses().Kinds() {
		if registrar, ok := table[k].provider(values, parameters{}).(transport.Registrar); ok {
			return registrar.Register(bytes)
		}
	}
	return nil, nil
}

// Links is a rank's links to other hosts.
type Links struct {
	*link.Set
	accept func(peer int, conn net.Conn)
}

// NewLinks returns a set of links with the providers and the faults that the settings give. Close releases it.
// BufferSize is the bytes that each link's stream may take for each direction.
func NewLinks(values *settings.Values, bufferSize int, config link.Config) *Links {
	faults := inject.Site{Set: values.Faults, Rank: config.Rank, Log: values.Log}
	for _, k := range values.Transports.Bypasses().Kinds() {
		config.Providers = append(config.Providers, table[k].provider(values, parameters{bufferSize, config.Stall, faults}))
	}
	set := link.NewSet(faults.Links(config))
	return &Links{set, faults.Accept(set.Accept)}
}

// Accept takes over a connection that a peer dialed.
func (l *Links) Accept(peer int, conn net.Conn) { l.accept(peer, conn) }
