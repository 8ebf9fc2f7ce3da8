package communicator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// GrowID starts a rendezvous for one Grow in this process, and returns its ID.
func (c *Communicator) GrowID() (bootstrap.ID, error) {
	g := &c.growing
	g.mu.Lock()
	defer g.mu.Unlock()
	if c.open.Err() != nil {
		return bootstrap.ID{}, c.closedError()
	}
	id, server, err := bootstrap.NewID(c.settings, c.size, false)
	if err != nil {
		return bootstrap.ID{}, c.errorContext("GrowID").local(err)
	}
	g.ids = append(slices.DeleteFunc(g.ids, growID.spent), growID{func() bootstrap.ID { return id }, time.Now(), server})
	return id, nil
}

// Grow returns a communicator of size ranks: the members of c, and newcomers that call Join.
// The members first agree on an ID by a collective, and then register at its rendezvous as the newcomers do.
func (c *Communicator) Grow(ctx context.Context, id bootstrap.ID, size int, options CreateOptions) (*Communicator, error) {
	values, err := c.prepareChild(ctx, "Grow", options, c.checkGrow(id, size))
	if err != nil {
		return nil, err
	}
	defer c.showRegrouping("Grow", nil)()
	call := &growCall{chosen: make(chan struct{})}
	earlier, leave := c.growing.enter(call)
	defer leave()
	id, nonce, err := c.agreeOnID(ctx, call, id, size, options)
	if err != nil {
		return nil, err
	}
	for _, other := range earlier {
		<-other.chosen // soon, since its arguments were gathered before this call's
		if other.token == call.token {
			return nil, c.usageError("Grow", "an earlier Grow is using the ID: give each call its own")
		}
	}
	defer c.growing.closeID(id) // this rank may fail before it gets as far as its own rendezvous
	members := topo.AllRanks(c.size)
	cr := creation{
		call: "Grow", settings: values, slot: bootstrap.Slot{Rank: c.rank, Size: size}, rendezvous: id.Rendezvous(values, c.rank),
		parent: c, previous: members, conditions: monitor.ChildConditions{Members: members, Child: nonce, Healthy: true},
	}
	return cr.run(ctx)
}

func (c *Communicator) checkGrow(id bootstrap.ID, size int) error {
	if size <= c.size || size > topo.MaxRanks {
		return fmt.Errorf("size %d is not above the present %d, and at most %d", size, c.size, topo.MaxRanks)
	}
	if id == (bootstrap.ID{}) {
		return nil
	}
	err := id.Check()
	if err == nil && id.Members() != c.size {
		return errors.New("the ID is not from this communicator's GrowID")
	}
	return err
}

// agreeOnID returns the ID that all members grow with, and a number that tells this call from all others.
// The ID needs no check, since the rank that gave it has checked it.
func (c *Communicator) agreeOnID(
	ctx context.Context, call *growCall, given bootstrap.ID, size int, options CreateOptions,
) (id bootstrap.ID, nonce uint64, err error) {
	defer close(call.chosen)
	own := childArguments{Size: int64(size), ID: given, Given: given != bootstrap.ID{}}
	if newest, ok := c.growing.newestID(); ok && !own.Given {
		own.ID, own.Made = newest.id(), newest.made.UnixNano()
	}
	all, err := c.gatherArguments(ctx, "Grow", own, options)
	if err != nil {
		c.growing.closeIDs()
		return bootstrap.ID{}, 0, err
	}
	id, err = c.chooseID(all)
	if err != nil {
		return bootstrap.ID{}, 0, err
	}
	call.token = id.Token()
	return id, all[0].Nonce, nil
}

// chooseID returns the ID that any member gave, or else the newest that any has made.
func (c *Communicator) chooseID(all []childArguments) (bootstrap.ID, error) {
	var none bootstrap.ID
	chosen := 0
	for rank, a := range all {
		switch best := all[chosen]; {
		case a.Size != best.Size:
			return none, c.mismatchError("Grow", rank, "rank %d gave size %d, rank %d gave size %d", chosen, best.Size, rank, a.Size)
		case a.Given && best.Given && a.ID != best.ID:
			return none, c.mismatchError("Grow", rank, "rank %d gave %v, rank %d gave %v", chosen, best.ID, rank, a.ID)
		case !best.Given && (a.Given || a.Made > best.Made):
			chosen = rank
		}
	}
	if all[chosen].ID == none {
		return none, c.usageError("Grow", "no member gave an ID, or has an unused one from GrowID")
	}
	return all[chosen].ID, nil
}

// growing is a rank's IDs from GrowID, and its calls of Grow.
type growing struct {
	mu    sync.Mutex  // guards both lists
	ids   []growID    // oldest first
	calls []*growCall // those in progress, oldest first
}

// growID is an ID whose rendezvous this rank serves.
type growID struct {
	id     func() bootstrap.ID // a function hides the secret from whatever prints a communicator
	made   time.Time
	server *bootstrap.Server
}

func (g growID) spent() bool { return g.server.Decided() }

// growCall is a call of Grow. Two calls must not share an ID, or each could get a mixture of the other's ranks.
type growCall struct {
	chosen chan struct{} // the call closes it once it has set token, or never will
	token  uint64        // of its ID
}

// newestID returns the last unused ID that this rank has made, if there is one.
func (g *growing) newestID() (_ growID, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ids = slices.DeleteFunc(g.ids, growID.spent)
	if len(g.ids) == 0 {
		return growID{}, false
	}
	return g.ids[len(g.ids)-1], true
}

// enter notes a call until leave is called, and returns the calls that came before it.
func (g *growing) enter(call *growCall) (earlier []*growCall, leave func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	earlier = slices.Clone(g.calls)
	g.calls = append(g.calls, call)
	return earlier, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.calls = slices.DeleteFunc(g.calls, func(other *growCall) bool { return other == call })
	}
}

// closeID ends an ID's rendezvous if this rank serves it, so that newcomers do not wait for a Grow that cannot come any more.
func (g *growing) closeID(id bootstrap.ID) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, own := range g.ids {
		if own.id() == id && !own.spent() {
			own.server.Close()
		}
	}
}

// closeIDs ends every rendezvous that this rank serves for a Grow, and waits until they are over.
func (g *growing) closeIDs() {
	g.mu.Lock()
	ids := g.ids
	g.ids = nil
	g.mu.Unlock()
	for _, own := range ids {
		own.server.Close()
		<-own.server.Done()
	}
}
