// Package rdmahost joins package verbs to a made-up host of package verbstest, which must not import it.
package rdmahost

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
)

// System returns the RDMA stack of a host, which is closed when the test ends. It has no memlock limit, whatever this process has.
func System(t testing.TB, host *verbstest.Host) *verbs.System {
	library := &verbs.Library{Symbol: host.Symbol, Call: host.Call}
	system := verbs.NewSystem(host.Sysfs.Root, func() (*verbs.Library, error) { return library, nil })
	system.MemlockLimit = func() (uint64, bool) { return 0, false }
	t.Cleanup(system.Close)
	return system
}

// LimitMemlock gives a stack the limit that Linux has by default. No rank may have started on it.
func LimitMemlock(system *verbs.System) {
	system.MemlockLimit = func() (uint64, bool) { return 8 << 20, true }
}
