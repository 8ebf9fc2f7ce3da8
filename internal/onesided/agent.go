package onesided

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Agent is one process's end of all its links, and holds its regions. It is safe for concurrent use.
type Agent struct {
	// These are set by Listen, and do not change.
	values *settings.Values
	secret wire.Secret
	info   agentInfo
	port   *socket.Port
	events *eventQueue
	empty  *Region // has no name and no memory, and stands in for a region in notes and renewals

	numbers atomic.Uint64 // the last number given to a region, a segment or a link

	life    context.Context // ends when Close begins
	end     context.CancelFunc
	setups  sync.WaitGroup // counts the link setups that Close must wait for
	closing sync.Once

	mu      sync.Mutex // guards the rest
	closed  bool
	regions map[string]*Region // by name
	peerTable
}

// Listen starts an agent at host:port.
func Listen(address string, opts []settings.Option) (*Agent, error) {
	a, err := listen(address, opts)
	return a, inCall(err, "listen at %q", address)
}

func listen(address string, opts []settings.Option) (*Agent, error) {
	values, err := settings.Resolve(nil, opts)
	if err == nil {
		values.AssumeRepairable()
		err = values.EnsureSecret()
	}
	if err != nil {
		return nil, invalid("%v", err)
	}
	a := &Agent{
		values: values, secret: values.Key(), events: newEventQueue(),
		regions: make(map[string]*Region), peerTable: newPeerTable(),
	}
	a.empty = a.newRegion(regionRef{}, ReadOnly, new(rma.Segments), nil)
	transports, missing := network.Detect(values, false)
	a.info = agentInfo{Incarnation: wire.Random() | 1, Transports: transports, Silence: values.Silence}
	if values.Transports.Has(kind.Shm) {
		a.info.Host = fmt.Sprint(sys.BootID(), sys.Namespace("net"), values.HostID)
	}
	if transports == 0 && !values.Transports.Has(kind.Shm) {
		return nil, fmt.Errorf("%w: only %s is allowed, and %s", failure.ErrInvalidUsage, missing[0].Kind.Title(), missing[0].Reason)
	}
	if err := a.open(address); err != nil {
		return nil, err
	}
	if values.Faults != nil {
		values.Faults.WarnOn(values.Log)
	}
	status.OfferMetrics(values.Metrics, values.Log)
	a.life, a.end = context.WithCancel(context.Background())
	a.port.Handle(setupRoute, a.secret, a.accept)
	a.port.Handle(routeTo(a.info.Address), a.secret, a.accept)
	return a, nil
}

// open opens the agent's port, and works out the address that it gives to peers.
func (a *Agent) open(address string) error {
	hosts, number, err := splitAddress(address)
	if err != nil {
		return err
	}
	bound, err := resolve(context.Background(), hosts)
	if err != nil {
		return invalid("%v", err)
	}
	reachable := bound
	if len(bound) == 0 || slices.ContainsFunc(bound, netip.Addr.IsUnspecified) {
		reachable, err = socket.LocalAddresses(a.values.Interfaces)
		if err != nil {
			return invalid("%v", err)
		}
		bound = reachable
		if len(a.values.Interfaces) == 0 {
			bound = nil // everywhere
			reachable = bridgesLast(reachable)
		}
	}
	a.port, err = socket.OpenOwn(bound, cmp.Or(socket.Range{First: number, Last: number}, a.values.Ports))
	if err != nil {
		return err
	}
	advertised := a.values.Advertised
	if advertised.Addr().IsValid() {
		reachable = []netip.Addr{advertised.Addr()}
	}
	a.info.Address = joinAddress(reachable, cmp.Or(advertised.Port(), a.port.Number()))
	return nil
}

// Address returns the address by which peers link to this agent.
func (a *Agent) Address() string { return a.info.Address }

// Close deregisters all regions, which ends their transfers, and then unlinks from all peers. It waits for those for
// the suspicion time at most.
func (a *Agent) Close() error {
	var errs []error
	a.closing.Do(func() {
		a.mu.Lock()
		a.closed = true
		regions := slices.Collect(maps.Values(a.regions))
		a.mu.Unlock()
		a.end()
		a.setups.Wait()
		for _, r := range append(regions, a.empty) {
			r.deregister(errorOfKind("its agent has closed", ErrClosed, ErrRevoked))
		}
		ctx, cancel := context.WithTimeout(context.Background(), a.values.Suspicion())
		defer cancel()
		errs = each(a.linked(), func(p *peer) error {
			if err := p.unlink(ctx, true); errors.Is(err, errForced) {
				return err
			}
			return nil // a peer that has left by itself misses nothing
		})
		a.port.Close()
		a.events.close()
	})
	return inCall(errors.Join(errs...), "Close")
}

// each calls a function for all items concurrently, and returns their errors in the items' order.
func each[T any](items []T, do func(T) error) []error {
	errs := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { errs[i] = do(item) })
	}
	running.Wait()
	return errs
}
