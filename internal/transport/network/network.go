// Package network assembles the transports between hosts from the settings. It finds those that this process can use,
// and makes a rank's links over them, wrapped for fault injection if the settings have rules.
// Communicators and transfer agents both come here, so neither knows any particular transport.
//
// To add a transport between hosts, implement transport.Provider in a package of its own, name it in package kind,
// and give it a row in this package's table.
//
// The package imports settings, topo, memory, inject, link and every provider. It has no state.
package network

import (
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/topo"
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
	provider func(values *settings.Values, rank Rank, faults inject.Site) transport.Provider
}

// Rank is what the providers need to know of a rank beyond its settings.
type Rank struct {
	// GPU describes its GPU, and is nil if it has none. Claim says where it runs in that case.
	GPU   func() *memory.GPU
	Claim topo.Claim
	// InPlace lets adapters use registered payloads in place. The links' user must then revoke them to end an operation early.
	InPlace bool
	// RingSize is the bytes that each link may take for each direction. MaxInFlight is what all of them may take beyond that.
	RingSize, MaxInFlight int
}

var table = map[kind.Kind]row{
	kind.RDMA: {
		detect: func(values *settings.Values, verify bool) error {
			if err := RDMA(values).Present(); err != nil || !verify {
				return err
			}
			return RDMA(values).Usable()
		},
		provider: func(values *settings.Values, rank Rank, faults inject.Site) transport.Provider {
			return &verbs.Provider{
				Config: *RDMA(values), GPU: rank.GPU, Claim: rank.Claim, InPlace: rank.InPlace,
				RingSize: rank.RingSize, MaxInFlight: rank.MaxInFlight, Wrap: faults.Verbs(),
			}
		},
	},
}

// RDMA returns what the settings say of RDMA.
func RDMA(values *settings.Values) *verbs.Config {
	system, given := values.RDMASystem.(*verbs.System)
	if !given {
		system = verbs.Host
	}
	gpuDistances := map[settings.Switch]topo.Distance{settings.Off: topo.Self, settings.Auto: topo.PXB, settings.On: topo.UnknownDistance}
	return &verbs.Config{
		System: system, Devices: values.RDMADevices, GID: values.RDMAGID,
		TrafficClass: uint8(values.RDMATrafficClass), ServiceLevel: uint8(values.RDMAServiceLevel), PKeyIndex: uint16(values.RDMAPKeyIndex),
		Timeout: uint8(values.RDMATimeout), Retries: uint8(values.RDMARetries),
		MaxGPUDistance: gpuDistances[values.GPUDirect], ProbeLimit: stall(values),
	}
}

// stall is how long a connection may be silent. It is short enough that one is replaced before its peer is suspected.
func stall(values *settings.Values) time.Duration { return values.Suspicion() / 3 }

// patience is how long a stream may wait for the network: until its queue pairs should have given up, but not for
// longer than the job would wait for a silent rank.
func patience(values *settings.Values) time.Duration {
	if values.RDMATimeout == 0 {
		return values.Silence
	}
	retrying := 4096 * time.Nanosecond << values.RDMATimeout * time.Duration(values.RDMARetries+1)
	return min(max(retrying, stall(values)), values.Silence)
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

// Pin pins registered memory for one-sided reads, with the best of the available transports that can do them.
// It returns nil and no error if none can.
func Pin(values *settings.Values, available kind.Set, m *memory.Registered) (transport.Registration, error) {
	for _, k := range available.Bypasses().Kinds() {
		if registrar, ok := table[k].provider(values, Rank{}, inject.Site{}).(transport.Registrar); ok {
			return registrar.Pin(m)
		}
	}
	return nil, nil
}

// Links is a rank's links to other hosts.
type Links struct {
	*link.Set
	accept func(peer int, conn net.Conn)
}

// NewLinks returns a set of links with the providers, the faults and the times that the settings give. Close releases it.
func NewLinks(values *settings.Values, rank Rank, config link.Config) *Links {
	config.Stall, config.Patience = stall(values), patience(values)
	faults := inject.Site{Set: values.Faults, Rank: config.Rank, Log: values.Log}
	for _, k := range values.Transports.Bypasses().Kinds() {
		config.Providers = append(config.Providers, table[k].provider(values, rank, faults))
	}
	set := link.NewSet(faults.Links(config))
	return &Links{set, faults.Accept(set.Accept)}
}

// Accept takes over a connection that a peer dialed.
func (l *Links) Accept(peer int, conn net.Conn) { l.accept(peer, conn) }
