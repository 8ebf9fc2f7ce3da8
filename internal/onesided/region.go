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

// Access is what peers may do.
type Access int

// The kinds of access, which package transfer documents.
const (
	Private Access = iota
	ReadOnly
	Writable
)

const maxName = 255

// Region is memory that an agent has registered. It is safe for concurrent use.
type Region struct {
	agent  *Agent
	ref    regionRef
	access Access
	mem    *rma.Memory

	releasing   sync.Once
	interrupted atomic.Bool // a peer's read of it has been cut short, and may be in flight; set by any progress thread

	mu        sync.Mutex        // guards the rest
	grants    map[uint64]*Grant // those that are not revoked, by id
	lastGrant uint64
	flows     flowList // all that may touch the memory
	gone      error    // why it is no longer registered
}

// defaultGrant is the id of the grant that opens a whole region to whoever looks up its name. A Private region has none.
const defaultGrant = 0

// Register gives memory a name. The memory must stay valid until [Region.Deregister] or [Agent.Close].
func (a *Agent) Register(name string, view memory.View, access Access, layout Layout) (*Region, error) {
	r, err := a.newRegion(name, view, access, layout)
	if err != nil {
		return nil, inCall(err, "register %q", name)
	}
	if err := a.addRegion(r); err != nil {
		r.mem.Release()
		return nil, inCall(err, "register %q", name)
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
	if a.info.Transports.Bypasses() != 0 {
		pin := func(m *memory.Registered) (transport.Registration, error) {
			return network.Pin(a.values, a.info.Transports, m)
		}
		if err := mem.Pin(pin); err != nil {
			a.values.Log.Info("tutti: a region will be copied through RDMA's own buffers", "region", name, "reason", err)
		}
	}
	r := &Region{
		agent: a, access: access, mem: mem,
		ref:    regionRef{a.info.Address, name, a.info.Incarnation, generation, defaultGrant, view.Size(), layout},
		grants: make(map[uint64]*Grant),
	}
	if access != Private {
		r.grants[defaultGrant] = &Grant{region: r, access: access, spans: []span{{0, view.Size()}}}
	}
	return r, nil
}

// addRegion publishes a region under its name.
func (a *Agent) addRegion(r *Region) error {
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

// region returns the region that has a name, or nil.
func (a *Agent) region(name string) *Region {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.regions[name]
}

// Handle returns what [Agent.Lookup] gives a peer.
func (r *Region) Handle() Handle { return Handle{r.ref} }

// Revoke ends all grants and all flows that use the region, and returns once those have let go of it.
func (r *Region) Revoke() { r.revoke(nil, errorOfKind("its owner has revoked it", ErrRevoked)) }

// Deregister is [Region.Revoke] for good. It frees the name, and the agent's hold on the memory.
func (r *Region) Deregister() {
	r.deregister(errorOfKind("its owner has deregistered it", ErrRevoked))
}

func (r *Region) deregister(why error) {
	r.mu.Lock()
	if r.gone == nil {
		r.gone = why
	}
	r.mu.Unlock()
	r.revoke(nil, why)
	r.releasing.Do(func() {
		a := r.agent
		a.mu.Lock()
		delete(a.regions, r.ref.name)
		a.mu.Unlock()
		each(a.linked(), func(p *peer) error { p.unexport(r); return nil })
		r.mem.Release()
	})
}

// revoke ends one grant and its flows, or with nil all grants and flows, and waits until those have let go of the
// region. The wait is short, because only progress threads touch the memory, and none ever waits for another process.
func (r *Region) revoke(only *Grant, why error) {
	ended := r.endGrants(only)
	for _, f := range ended {
		f.peer.post(func() { f.abort(why) }) // a progress thread that has ended releases its flows by itself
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

// admitOwn lets a flow that this agent initiates use the region, if start reports that it has posted the flow.
// It tells start whether the region has no other flow.
func (r *Region) admitOwn(f *flow, start func(alone bool) bool) (started bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gone != nil {
		return false, fmt.Errorf("the local region %q: %w", r.ref.name, r.gone)
	}
	started = start(r.flows.first == nil) // under the lock, so that the abort of a revocation is posted after it
	if started {
		r.flows.add(&f.inRegion)
	}
	return started, nil
}

// admitPeer lets a flow that a peer has initiated use the region, if the grant allows it.
func (r *Region) admitPeer(f *flow, grant uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	g, err := r.liveGrant(grant)
	if err == nil && !f.source && g.access != Writable {
		err = ErrReadOnly
	}
	if err == nil {
		f.region = r
		f.grant = g
		r.flows.add(&f.inRegion)
		g.flows.add(&f.inGrant)
	}
	return err
}

// liveGrant returns a grant that has not been revoked. The caller holds the region's lock.
func (r *Region) liveGrant(grant uint64) (*Grant, error) {
	switch g := r.grants[grant]; {
	case g != nil:
		return g, nil
	case grant == defaultGrant && r.access == Private:
		return nil, errorOfKind("the region is private, and needs a grant", ErrUnknownRegion)
	}
	return nil, errorOfKind("its owner has revoked it", ErrRevoked)
}

// checkLookup returns why a peer may not look the region up, or nil if it may.
func (r *Region) checkLookup() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.liveGrant(defaultGrant)
	return err
}

func (r *Region) removeFlow(f *flow) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f.inRegion.remove()
	f.inGrant.remove()
}
