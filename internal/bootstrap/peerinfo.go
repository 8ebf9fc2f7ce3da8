package bootstrap

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Describe returns this process's row of a new peer table. inParent is its row in the parent communicator, or nil.
// The caller adds what only the transports and the GPU can say.
func Describe(values *settings.Values, addresses []netip.AddrPort, inParent *topo.PeerInfo) topo.PeerInfo {
	hostname, _ := os.Hostname() // a label, never an address
	self := topo.PeerInfo{
		Token: wire.Random(), Incarnation: wire.Self,
		Name: cmp.Or(values.HostID, hostname, "an unnamed host"), Addresses: addresses,
		Machine: hashOf(sys.BootID()), Network: thisNetwork(), Cores: sys.Affinity().Bytes(),
		Silence: values.Silence, SilenceIsSet: values.SilenceIsSet, Repairable: values.Repairable,
		Strict: values.Strict, Reproducible: values.Reproducible, SingleCopy: values.SingleCopy,
		Algorithm: values.Algorithm, ChunkSize: values.ChunkSize,
	}
	if inParent == nil {
		self.Quota, self.QuotaGroup = sys.Quota()
	} else { // reading the cgroups again would show in the time of a repair
		self.Quota, self.QuotaGroup = inParent.Quota, inParent.QuotaGroup
	}
	if values.Transports.Has(kind.Shm) {
		self.Host = hashOf(sys.BootID(), sys.Namespace("net"), values.HostID)
	}
	return self
}

// thisNetwork identifies this process's network namespace, among those of all machines.
func thisNetwork() uint64 { return hashOf(sys.BootID(), sys.Namespace("net")) }

// hashOf condenses some names into a number that is never 0.
func hashOf(parts ...string) uint64 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return binary.LittleEndian.Uint64(sum[:]) | 1
}
