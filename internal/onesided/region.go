package onesided

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/network"
)

// Access is what peers may do. It does not bind a region's own agent.
type Access int

// The kinds of access.
const (
	// Private keeps peers out, but for those that hold a [Grant].
	Private Access = iota
	// ReadOnly allows pulls.
	ReadOnly
	// Writable allows pulls and pushes.
	Writable
)

const maxName = 255

// Region is memory that an agent has registered. It is safe for concurrent use.
type Region struct {
	agent  *Agent
	ref    reference
	access Access
	mem    *rma.Memory

	releasing   sync.Once
	interrupted atomic.Bool // a peer's reading of it has been cut short

	mu        sync.Mutex
	grants    map[uint64]*Grant // that are live
	lastGrant uint64
	flows     chain // that may touch it
	gone      error // why it is no longer registered
}

// byName is the grant that a region's name stands for.
const byName = 0

// Register gives memory a name.
func (a *Agent) Register(name string, view memory.View, access Access, layout Layout) (r *Region, err error) {
	if r, err = a.newRegion(name, view, access, layout); err == nil {
		if err = a.enter(r); err != nil {
			r.mem.Release()
		}
	}
	if err != nil {
		return nil, during(err, "register %q", name)
	}
	return r, nil
}

func (a *Agent) newRegion(name string, view memory.View, access Access, layout Layout) (*Region, error) {
	switch {
	case name == "" || len(name) > maxName:
		return nil, invalid("a name has 1 to %d bytes", maxName)
	case !view.Valid() || view.Length == 0:
		return nil, invalid("%d elements at address %p", view.Length, view.Data)
	case access < Private || access > Writable:
		return nil, invalid("an access of %d", access)
	}
	layout, err := layout.within(view.Size())
	if err != nil {
		return nil, err
	}
	generation := a.numbers.Add(1)
	mem, err := rma.Register(view, generation)
	if err != nil {
		return nil, invalid("%v", err)
	}
	if mem.Device == nil {
		register := func(bytes []byte) (transport.Registration, error) {
			return network.Register(a.values, a.card.Transports, bytes)
		}
		if err := mem.Pin(register); err != nil {
			a.values.Log.Info("tutti: a region will be copied through RDMA rings", "region", name, "reason", err)
		}
	}
	r := &Region{
		agent: a, access: access, mem: mem,
		ref:    reference{a.card.Address, name, a.card.Incarnation, generation, byName, view.Size(), layout},
		grants: make(map[uint64]*Grant),
	}
	if access != Private {
		r.grants[byName] = &Grant{region: r, access: access, spans: []span{{0, view.Size()}}}
	}
	return r, nil
}

func (a *Agent) enter(r *Region) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.closed:
		return ErrClosed
	case a.regions[r.ref.name] != nil:
		return invalid("the name is taken")
	}
	a.regions[r.ref.name] = r
	return nil
}

// region returns the one that has a name now, or nil.
func (a *Agent) region(name string) *Region {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.regions[name]
}

// Handle returns what [Agent.Lookup] gives a peer.
func (r *Region) Handle() Handle { return Handle{r.ref} }

// Revoke ends every transfer that uses the region, its own agent's too, and all handles and grants so far.
// Its name stays closed to peers until it is registered anew. It needs nothing from any peer. Once it returns, no byte changes until the owner starts a pull or makes a
// new grant, and no pull that was reading the region succeeds.
func (r *Region) Revoke() { r.withdraw(nil, describe("its owner has revoked it", ErrRevoked)) }

// Deregister is [Region.Revoke] for good. It frees the name, and the agent's hold on the memory.
func (r *Region) Deregister() {
	r.deregister(describe("its owner has deregistered it", ErrRevoked))
}

func (r *Region) deregister(why error) {
	r.mu.Lock()
	if r.gone == nil {
		r.gone = why
	}
	r.mu.Unlock()
	r.withdraw(nil, why)
	r.releasing.Do(func() {
		a := r.agent
		a.mu.Lock()
		delete(a.regions, r.ref.name)
		a.mu.Unlock()
		each(a.linked(), func(p *peer) error { p.forget(r); return nil })
		r.mem.Release()
	})
}

// withdraw ends one grant and its flows, or with nil everything, and waits until they have let go.
// Only a peer's driver touches memory, and none ever waits for another process.
func (r *Region) withdraw(only *Grant, why error) {
	ended := r.endGrants(only)
	for _, f := range ended {
		f.peer.post(func() { f.abort(why) }) // a driver that has stopped lets go by itself
	}
	for _, f := range ended {
		<-f.released
	}
}

// endGrants closes one grant, or with nil all, to new flows. It returns the flows that must end with that.
func (r *Region) endGrants(only *Grant) []*flow {
	r.mu.Lock()
	defer r.mu.Unlock()
	if only != nil {
		delete(r.grants, only.id)
		return slices.Collect(only.flows.all())
	}
	r.grants = make(map[uint64]*Grant) // clearing a map costs as much as the most that it has ever held
	return slices.Collect(r.flows.all())
}

// lend lets a flow of this agent's own use the region, if start reports that it has been handed over.
func (r *Region) lend(f *flow, start func() bool) (started bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gone != nil {
		return false, fmt.Errorf("the local region %q: %w", r.ref.name, r.gone)
	}
	if started = start(); started { // under the lock, so that an abort comes after it
		r.flows.add(&f.inRegion)
	}
	return started, nil
}

// admit lets a peer's flow use the region, under a grant.
func (r *Region) admit(f *flow, grant uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	g, err := r.live(grant)
	if err == nil && !f.source && g.access != Writable {
		err = ErrReadOnly
	}
	if err == nil {
		f.region, f.grant = r, g
		r.flows.add(&f.inRegion)
		g.flows.add(&f.inGrant)
	}
	return err
}

func (r *Region) live(grant uint64) (*Grant, error) {
	switch g := r.grants[grant]; {
	case g != nil:
		return g, nil
	case grant == byName && r.access == Private:
		return nil, describe("the region is private, and needs a grant", ErrUnknownRegion)
	}
	return nil, describe("its owner has revoked it", ErrRevoked)
}

// offered says why a peer may not look the region up, if it may not.
func (r *Region) offered() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.live(byName)
	return err
}

func (r *Region) takeBack(f *flow) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f.inRegion.remove()
	f.inGrant.remove()
}
