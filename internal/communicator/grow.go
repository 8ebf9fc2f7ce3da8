package communicator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// offers is the IDs that a rank has made with GrowID.
type offers struct {
	mu   sync.Mutex
	list []offer // oldest first

	growing []*growth // the calls of Grow that are in progress, oldest first
}

// growth is a call of Grow. Two that met at one rendezvous could each get a mixture of the other's ranks.
type growth struct {
	chosen chan struct{} // closed once token is set, or never will be
	token  uint64        // of its ID
}

type offer struct {
	id     func() ID // a function hides its secret from whatever prints a Comm
	made   time.Time
	server *bootstrap.Server
}

// GrowID makes an ID for one [Comm.Grow], which the application carries to the
// newcomers. It is local, and any member may call it. This rank then serves their
// meeting, so the ID lasts until it is used or expires, or c is closed.
func (c *Communicator) GrowID() (ID, error) {
	own := &c.offers
	own.mu.Lock()
	defer own.mu.Unlock()
	if c.open.Err() != nil {
		return ID{}, c.closedError()
	}
	id, server, err := invite(c.settings, c.size, false)
	if err != nil {
		return ID{}, c.errorContext("GrowID").local(err)
	}
	own.list = append(slices.DeleteFunc(own.list, offer.spent), offer{func() ID { return id }, time.Now(), server})
	return id, nil
}

func (o offer) spent() bool { return o.server.Decided() }

func (own *offers) last() (last offer) {
	own.mu.Lock()
	defer own.mu.Unlock()
	if own.list = slices.DeleteFunc(own.list, offer.spent); len(own.list) > 0 {
		last = own.list[len(own.list)-1]
	}
	return last
}

// enter notes a call of Grow until leave is called, and returns those that came before it.
func (own *offers) enter(g *growth) (earlier []*growth, leave func()) {
	own.mu.Lock()
	defer own.mu.Unlock()
	earlier = slices.Clone(own.growing)
	own.growing = append(own.growing, g)
	return earlier, func() {
		own.mu.Lock()
		defer own.mu.Unlock()
		own.growing = slices.DeleteFunc(own.growing, func(other *growth) bool { return other == g })
	}
}

// withdraw ends the wait of newcomers for whom no Grow can come any more.
func (own *offers) withdraw(id ID) {
	own.mu.Lock()
	defer own.mu.Unlock()
	for _, o := range own.list {
		if o.id() == id && !o.spent() {
			o.server.Close()
		}
	}
}

func (own *offers) withdrawAll() {
	own.mu.Lock()
	offers := own.list
	own.list = nil
	own.mu.Unlock()
	for _, o := range offers {
		o.server.Close()
		<-o.server.Done()
	}
}

// Grow returns a communicator of size ranks, in which the members of c keep their
// ranks, and newcomers that call [Join] have the rest. Every member calls it, in
// its place among the collectives, with the ID from [Comm.GrowID] or with the
// zero ID. If all give the zero ID, it is the newest unused one that any made.
//
// All ranks get the new communicator, or none. c stays usable, also if a
// newcomer fails to come, and may be closed before or after its child.
func (c *Communicator) Grow(ctx context.Context, id ID, size int, options CreateOptions) (*Communicator, error) {
	values, err := c.prepare(ctx, "Grow", options, c.checkGrowth(id, size))
	if err != nil {
		return nil, err
	}
	defer c.regroup("Grow", nil)()
	g := &growth{chosen: make(chan struct{})}
	earlier, leave := c.offers.enter(g)
	defer leave()
	id, nonce, err := c.agreeOnID(ctx, g, id, size, options)
	if err != nil {
		return nil, err
	}
	for _, other := range earlier {
		<-other.chosen // soon, since its wishes were gathered before this call's
		if other.token == g.token {
			return nil, c.errorContext("Grow").local(fmt.Errorf("%w: an earlier Grow is using the ID: give each call its own", failure.ErrInvalidUsage))
		}
	}
	at, _, _ := meetingOf(id, values, c.rank) // the rank that gave it has checked it
	members := topo.AllRanks(c.size)
	defer c.offers.withdraw(id) // this rank may fail before it gets as far as its own rendezvous
	return birth{
		call: "Grow", values: values, Slot: bootstrap.Slot{Rank: c.rank, Size: size}, meeting: at,
		parent: c, previous: members, reliance: monitor.ChildConditions{Members: members, Child: nonce, Healthy: true},
	}.run(ctx)
}

// agreeOnID returns the ID that all members grow with, and a number that tells this call from all others.
func (c *Communicator) agreeOnID(ctx context.Context, g *growth, given ID, size int, options CreateOptions) (id ID, nonce uint64, err error) {
	defer close(g.chosen)
	own := wish{Size: int64(size), ID: given, Given: given != ID{}}
	last := c.offers.last()
	if !own.Given && last.server != nil {
		own.ID, own.Made = last.id(), last.made.UnixNano()
	}
	wishes, err := c.gatherWishes(ctx, "Grow", own, options)
	if err != nil {
		c.offers.withdrawAll()
		return ID{}, 0, err
	}
	id, err = c.chooseID(wishes)
	if err != nil {
		return ID{}, 0, err
	}
	invitation, _, _ := OpenID(id) // the rank that gave it has checked it
	g.token = invitation.Token
	return id, wishes[0].Nonce, nil
}

func (c *Communicator) checkGrowth(id ID, size int) error {
	if size <= c.size || size > topo.MaxRanks {
		return fmt.Errorf("size %d is not above the present %d, and at most %d", size, c.size, topo.MaxRanks)
	}
	if id == (ID{}) {
		return nil
	}
	inv, _, err := OpenID(id)
	if err == nil && int(inv.Members) != c.size {
		return errors.New("the ID is not from this communicator's GrowID")
	}
	return err
}

func (c *Communicator) chooseID(wishes []wish) (ID, error) {
	chosen := 0
	for rank, w := range wishes {
		switch best := wishes[chosen]; {
		case w.Size != best.Size:
			return ID{}, c.differs("Grow", rank, fmt.Sprintf("rank %d gave size %d, rank %d gave size %d", chosen, best.Size, rank, w.Size))
		case w.Given && best.Given && w.ID != best.ID:
			return ID{}, c.differs("Grow", rank, fmt.Sprintf("rank %d gave %v, rank %d gave %v", chosen, best.ID, rank, w.ID))
		case !best.Given && (w.Given || w.Made > best.Made):
			chosen = rank
		}
	}
	if wishes[chosen].ID == (ID{}) {
		return ID{}, c.errorContext("Grow").local(fmt.Errorf("%w: no member gave an ID, or has an unused one from GrowID", failure.ErrInvalidUsage))
	}
	return wishes[chosen].ID, nil
}

// Join is a newcomer's side of [Comm.Grow]. Its rank is from the old size up to the new.
func Join(ctx context.Context, id ID, size, rank int, options CreateOptions) (*Communicator, error) {
	values, err := options.load("Join", nil)
	if err != nil {
		return nil, err
	}
	at, members, err := meetingOf(id, values, rank)
	switch {
	case err != nil:
	case members == 0:
		err = errors.New("an ID from NewID is for Init")
	case size <= members:
		err = fmt.Errorf("size %d is not above the present %d", size, members)
	case rank < members || rank >= size:
		err = fmt.Errorf("a newcomer's rank is from %d to %d, not %d", members, size-1, rank)
	default:
		err = checkPlace(ctx, size, rank)
	}
	if err != nil {
		return nil, failure.Invalid("Join", err)
	}
	return birth{call: "Join", options: options, values: values, Slot: bootstrap.Slot{Rank: rank, Size: size}, meeting: at, previous: topo.AllRanks(members)}.run(ctx)
}
