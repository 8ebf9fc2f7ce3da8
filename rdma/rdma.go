// Package rdma lets communicators carry data between hosts over InfiniBand and
// RoCE. Importing it is enough:
//
//	import _ "github.com/tutti-ccl/tutti/rdma"
//
// It loads libibverbs at run time, and needs no cgo. Where that or a device is
// missing, links use TCP, and [Probe] says why.
package rdma

import (
	"fmt"
	"net/netip"

	"github.com/ebitengine/purego"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

func init() { verbs.Host = verbs.NewSystem("/sys", load) }

// load opens libibverbs. It runs once, when RDMA is first needed.
func load() (*verbs.Library, error) {
	handle, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return nil, fmt.Errorf("libibverbs is not installed: %w", err)
	}
	symbol := func(name string) (uintptr, error) { return purego.Dlsym(handle, name) }
	return &verbs.Library{Symbol: symbol, Call: purego.SyscallN}, nil
}

// Port is an active port of an adapter.
type Port struct {
	Name     string // device:port
	Gbps     int
	RoCE     bool // and not InfiniBand
	GID      netip.Addr
	GIDIndex int
	Slow     bool  // others are at least twice as fast, so it is a last resort
	Err      error // why it cannot be used, if it cannot
}

// Probe returns the ports that a communicator with these options would try, in the
// order of their rail numbers. If there are none, it says why. It sends nothing.
func Probe(opts ...tutti.Option) ([]Port, error) {
	values, err := settings.Resolve(nil, opts)
	if err != nil {
		return nil, fmt.Errorf("rdma: Probe: %w: %w", tutti.ErrInvalidArgument, err)
	}
	found, troubles, err := network.RDMA(values).Check()
	var ports []Port
	for i, p := range found {
		ports = append(ports, Port{p.Name, p.Gbps, p.Ethernet, p.GID.Unmap(), p.GIDIndex, p.Slow, troubles[i]})
	}
	return ports, err
}
