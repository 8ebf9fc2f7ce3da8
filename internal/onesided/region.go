package onesided

import (
	"context"
	"fmt"
	"maps"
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

var errNameLength = invalid("a name has 1 to %d bytes", maxName)

// Region is memory that an agent has registered. It is safe for concurrent use.
type Region struct {
	agent  *Agent
	ref    regionRef
	access Access
	mem    *rma.Segments

	releasing   sync.Once
	interrupted atomic.Bool // a peer's read of it has been cut short, and may be in flight; set by any progress thread

	mu        sync.Mutex        // guards the rest
	grants    map[uint64]*Grant // by id, until they have ended and their flows have let go
	lastGrant uint64
	flows     flowList        // all that may touch the memory
	term      context.Context // ends with the next revocation, which is its cause
	endTerm   context.CancelCauseFunc
	gone      error // why it is no longer registered
}

// defaultGrant is the id of the grant that opens a whole region to whoever looks up its name. A Private region has none.
const defaultGrant = 0

// Register gives memory a name. The memory must stay valid until [Region.Deregister] or [Agent.Close].
func (a *Agent) Register(name string, view memory.View, access Access, layout Layout) (r *Region, err error) {
	p, err := placeWhole(view, layout)
	if err == nil {
		r, err = a.register(name, &p, access, false)
	}
	return r, inCall(err, "register %q", name)
}

// RegisterLayers is [Agent.Register] for a cache that has a view for each layer.
func (a *Agent) RegisterLayers(name string, layers []memory.View, access Access, layout Layout) (r *Region, err error) {
	p, err := placeLayers(layers, layout)
	if err == nil {
		r, err = a.register(name, &p, access, true)
	}
	return r, inCall(err, "register %q", name)
}

func (a *Agent) register(name string, p *placement, access Access, blocksOnly bool) (*Region, error) {
	switch {
	case name == "" || len(name) > maxName:
		return nil, errNameLength
	case access < Private || access > Writable:
		return nil, invalid("an access of %d", access)
	}
	mem, err := rma.RegisterSegments(p.views, p.stride(), func() uint64 { return a.numbers.Add(1) })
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
	ref := regionRef{
		address: a.info.Address, name: name, incarnation: a.info.Incarnation, generation: a.numbers.Add(1),
		size: p.size, layout: p.layout, blocksOnly: blocksOnly,
	}
	r := a.newRegion(ref, access, mem, p.spans())
	if err := a.addRegion(r); err != nil {
		mem.Release()
		return nil, err
	}
	return r, nil
}

func (a *Agent) newRegion(ref regionRef, access Access, mem *rma.Segments, spans []span) *Region {
	r := &Region{agent: a, ref: ref, access: access, mem: mem, grants: make(map[uint64]*Grant)}
	r.term, r.endTerm = context.WithCancelCause(context.Background())
	if access != Private {
		r.grants[defaultGrant] = &Grant{region: r, access: access, spans: spans}
	}
	return r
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
func (r *Region) Revoke() { r.revoke(errorOfKind("its owner has revoked it", ErrRevoked)) }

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
	r.revoke(why)
	r.releasing.Do(func() {
		a := r.agent
		a.mu.Lock()
		delete(a.regions, r.ref.name)
		a.mu.Unlock()
		each(a.linked(), func(p *peer) error { p.unexport(r); return nil })
		r.mem.Release()
	})
}

// revoke ends all grants and flows, and waits until those have let go of the region.
func (r *Region) revoke(why error) {
	r.mu.Lock()
	grants, flows := slices.Collect(maps.Values(r.grants)), slices.Collect(r.flows.all())
	for _, g := range grants {
		g.end()
	}
	r.endTerm(why)
	r.term, r.endTerm = context.WithCancelCause(context.Background())
	r.mu.Unlock()
	abortAll(flows, why)
	r.forget(grants...)
}

// abortAll ends flows, and waits until they have let go of their regions. The wait is short, because only progress
// threads touch the memory, and none ever waits for another process.
func abortAll(flows []*flow, why error) {
	for _, f := range flows {
		f.peer.post(func() { f.abort(why) }) // a progress thread that has ended releases its flows by itself
	}
	for _, f := range flows {
		<-f.released
	}
}

// forget drops grants that have ended, and whose flows have let go.
func (r *Region) forget(grants ...*Grant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range grants {
		if r.grants[g.id] == g {
			delete(r.grants, g.id)
		}
	}
	if len(r.grants) == 0 {
		r.grants = make(map[uint64]*Grant) // a walk over a map costs as much as the most that it has ever held
	}
}

// currentTerm returns a context that ends when the region is next revoked.
func (r *Region) currentTerm() (context.Context, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.term, r.endedLocally(r.gone)
}

// endedLocally returns the error of a transfer that its own agent's region has ended, or nil for nil.
func (r *Region) endedLocally(why error) error {
	if why == nil || r.ref.name == "" {
		return why
	}
	return fmt.Errorf("the local region %q: %w", r.ref.name, why)
}

// admitOwn lets a flow that this agent initiates use the region, if the term in which its transfer was started has not
// ended, and if start reports that it has posted the flow. It tells start whether the region has no other flow.
func (r *Region) admitOwn(term context.Context, f *flow, start func(alone bool) bool) (started bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if term != r.term {
		return false, r.endedLocally(context.Cause(term))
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
		if f.Renew {
			g.restartLease()
		}
	}
	return err
}

// liveGrant returns a grant that has not been revoked. The caller holds the region's lock.
func (r *Region) liveGrant(grant uint64) (*Grant, error) {
	switch g := r.grants[grant]; {
	case g != nil && !g.ended:
		return g, nil
	case grant == defaultGrant && r.access == Private:
		return nil, errorOfKind("the region is private, and needs a grant", ErrUnknownRegion)
	case grant&namedBit != 0:
		return nil, errorOfKind("it has no such grant: that has expired, or been revoked, or was never made", ErrRevoked)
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
