package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Agent serves one process's regions to its peers, and runs its transfers. It is safe for concurrent use.
type Agent struct {
	values  *settings.Values
	secret  wire.Secret
	card    card
	port    *port.Port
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
func Listen(address string, opts ...tutti.Option) (*Agent, error) {
	a, err := listen(address, opts)
	return a, during(err, "listen at %q", address)
}

func listen(address string, opts []tutti.Option) (*Agent, error) {
	values, err := settings.Resolve(nil, opts)
	if err == nil {
		values.AssumeRepairable()
		err = values.EnsureSecret()
	}
	if err != nil {
		return nil, invalid("%v", err)
	}
	a := &Agent{values: values, secret: values.Key(), events: newEventQueue(), regions: make(map[string]*Region), roster: newRoster()}
	a.card = card{Incarnation: wire.Random() | 1, TCP: values.TCP, Silence: values.Silence}
	if values.Shm {
		a.card.Host = fmt.Sprint(sys.BootID(), sys.Namespace("net"), values.HostID)
	}
	if values.RDMA {
		err = values.Rails.Present()
		if a.card.RDMA = err == nil; err != nil && !values.Shm && !values.TCP {
			return nil, fmt.Errorf("%w: only RDMA is allowed, and %w", tutti.ErrInvalidUsage, err)
		}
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
	return a, nil
}

// open opens the agent's port, and settles its address.
func (a *Agent) open(address string) error {
	host, number, err := splitAddress(address)
	if err != nil {
		return err
	}
	var bound, reachable []netip.Addr
	if ip, _ := netip.ParseAddr(host); host == "" || ip.IsUnspecified() {
		if reachable, err = port.LocalAddresses(a.values.Interfaces); len(a.values.Interfaces) > 0 {
			bound = reachable
		}
	} else {
		bound, err = net.DefaultResolver.LookupNetIP(context.Background(), "ip", host)
		for i := range bound {
			bound[i] = bound[i].Unmap()
		}
		reachable = bound
	}
	if err != nil {
		return invalid("%v", err)
	}
	if a.port, err = port.OpenOwn(bound, cmp.Or(port.Range{First: number, Last: number}, a.values.Ports)); err != nil {
		return err
	}
	advertised := a.values.Advertised
	a.card.Address = netip.AddrPortFrom(cmp.Or(advertised.Addr(), reachable[0]), cmp.Or(advertised.Port(), a.port.Number())).String()
	return nil
}

func splitAddress(address string) (host string, port uint16, err error) {
	host, text, err := net.SplitHostPort(address)
	number, bad := strconv.ParseUint(text, 10, 16)
	if err != nil || bad != nil {
		return "", 0, invalid("want host:port, with an IPv6 address in brackets")
	}
	return host, uint16(number), nil
}

// Address returns the host:port by which peers link to this agent.
func (a *Agent) Address() string { return a.card.Address }

// Close ends all transfers, deregisters all regions, and unlinks. It waits the silence limit at most for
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
		ctx, cancel := context.WithTimeout(context.Background(), a.card.Silence)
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
