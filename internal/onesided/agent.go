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

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Agent serves one process's regions to its peers, and runs its transfers. It is safe for concurrent use.
type Agent struct {
	values  *settings.Values
	secret  wire.Secret
	card    card
	port    *socket.Port
	numbers atomic.Uint64 // of regions and links
	events  *eventQueue

	life     context.Context // ends when Close begins
	end      context.CancelFunc
	meetings sync.WaitGroup
	closing  sync.Once

	mu      sync.Mutex
	closed  bool
	regions map[string]*Region
	roster
}

// Listen starts an agent at host:port. Port 0 takes one from TUTTI_PORT_RANGE, or from the kernel. With no
// host, as in ":0", it listens on TUTTI_IFACE or everywhere. It needs a secret, from [tutti.WithSecret] or
// TUTTI_SECRET, and links only to agents that have the same.
func Listen(address string, opts []settings.Option) (*Agent, error) {
	a, err := listen(address, opts)
	return a, during(err, "listen at %q", address)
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
	a := &Agent{values: values, secret: values.Key(), events: newEventQueue(), regions: make(map[string]*Region), roster: newRoster()}
	transports, missing := network.Detect(values, false)
	a.card = card{Incarnation: wire.Random() | 1, Transports: transports, Silence: values.Silence}
	if values.Transports.Has(kind.Shm) {
		a.card.Host = fmt.Sprint(sys.BootID(), sys.Namespace("net"), values.HostID)
	}
	if transports == 0 && !values.Transports.Has(kind.Shm) {
		return nil, fmt.Errorf("%w: only %s is allowed, and %s", tutti.ErrInvalidUsage, missing[0].Kind.Title(), missing[0].Reason)
	}
	if err := a.open(address); err != nil {
		return nil, err
	}
	if values.Faults != nil {
		values.Faults.WarnOn(values.Log)
	}
	status.OfferMetrics(values.Metrics, values.Log)
	a.life, a.end = context.WithCancel(context.Background())
	a.port.Handle(meetingRoute, a.secret, a.welcome)
	a.port.Handle(routeTo(a.card.Address), a.secret, a.welcome)
	return a, nil
}

// open opens the agent's port, and settles its address.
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
			bound, reachable = nil, bridgesLast(reachable)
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
	a.card.Address = joinAddress(reachable, cmp.Or(advertised.Port(), a.port.Number()))
	return nil
}

// Address returns the host:port by which peers link to this agent. If the agent listens on
// several IP addresses, the host is a list of them with commas, which [Agent.Link] tries in turn.
func (a *Agent) Address() string { return a.card.Address }

// Close ends all transfers, deregisters all regions, and unlinks. It waits 3 s at most for
// peers to agree, and frees everything whether they do or not. It may be repeated.
func (a *Agent) Close() error {
	var errs []error
	a.closing.Do(func() {
		a.mu.Lock()
		a.closed = true
		regions := slices.Collect(maps.Values(a.regions))
		a.mu.Unlock()
		a.end()
		a.meetings.Wait()
		for _, r := range regions {
			r.deregister(describe("its agent has closed", ErrClosed, ErrRevoked))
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
	return during(errors.Join(errs...), "Close")
}

// each runs a function for all items at once.
func each[T any](items []T, do func(T) error) []error {
	errs := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { errs[i] = do(item) })
	}
	running.Wait()
	return errs
}

// Lookup returns a handle for the region that a linked peer has under a name.
func (a *Agent) Lookup(ctx context.Context, peer, name string) (Handle, error) {
	h, err := a.lookup(ctx, peer, name)
	return h, during(err, "look up %q at %s", name, peer)
}

func (a *Agent) lookup(ctx context.Context, address, name string) (Handle, error) {
	switch {
	case ctx == nil:
		return Handle{}, errNilContext
	case len(name) > maxName:
		return Handle{}, invalid("a name has 1 to %d bytes", maxName)
	}
	p, err := a.at(address)
	if err != nil {
		return Handle{}, err
	}
	answer := make(chan *outcome, 1)
	p.post(func() { p.ask(name, answer) })
	select {
	case o := <-answer:
		if o == nil {
			return Handle{}, errLeaving
		}
		if o.Found == nil {
			return Handle{}, cmp.Or(o.err(), errProtocol)
		}
		return Handle{*o.Found}, nil
	case <-p.done:
		return Handle{}, p.ended()
	case <-ctx.Done():
		return Handle{}, ctx.Err()
	}
}

// ask starts a lookup, or closes the channel if it is too late for one.
func (p *peer) ask(name string, answer chan<- *outcome) {
	if p.leaving && p.err == nil {
		close(answer)
		return
	}
	id := p.newID()
	p.lookups[id] = answer
	p.tell(lookupFrame, id, (*text)(&name))
}

// find answers a peer's Lookup.
func (a *Agent) find(name string) *outcome {
	r := a.region(name)
	if r == nil {
		return outcomeOf(ErrUnknownRegion)
	}
	if err := r.offered(); err != nil {
		return outcomeOf(err)
	}
	return &outcome{Found: &r.ref}
}
