package elastic

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// stateKind says what a member's copy of the state is worth. A greater value is worth more.
type stateKind uint8

const (
	noState      stateKind = iota // the member is new, or its copy may be half changed
	initialState                  // a founder's own, which may differ from another founder's
	currentState                  // the group's
)

var errStateLost = errors.New("every member that had the state is gone")

// memberInfo is what each member tells the others on a new communicator.
type memberInfo struct {
	Member
	doors             []string // all the addresses of its door
	token             uint64   // names its record in the directory
	holds             stateKind
	steps             uint64
	group, generation uint64
	minSize, maxSize  int
	leaving           bool // it is here only to see that the state is not lost
	hasSpares         bool // newcomers wait at its door
}

func (i *memberInfo) Fields(c *wire.Codec) {
	c.String(&i.Name)
	c.String(&i.Door)
	wire.Number(c, &i.id)
	wire.List(c, &i.doors, (*wire.Codec).String)
	wire.Number(c, &i.token)
	wire.Number(c, &i.holds)
	wire.Number(c, &i.steps)
	wire.Number(c, &i.group)
	wire.Number(c, &i.generation)
	wire.Number(c, &i.minSize)
	wire.Number(c, &i.maxSize)
	c.Bool(&i.leaving)
	c.Bool(&i.hasSpares)
}

func (g *Group) ownInfo() memberInfo {
	own := memberInfo{
		Member: g.self, doors: g.door.addresses, holds: g.holds, steps: g.steps, group: g.id, generation: g.generation,
		minSize: g.minSize, maxSize: g.maxSize, leaving: g.leaving, hasSpares: len(g.door.waiting()) > 0,
	}
	if g.registration != nil {
		own.token = g.registration.token
	}
	return own
}

// syncState finds out who is in a new communicator, and has the member with the best state send it to those that lack
// it. All ranks call it together.
func (g *Group) syncState(ctx context.Context) error {
	all, err := exchangeInfo(ctx, g.comm, g.ownInfo())
	if err != nil {
		return err
	}
	// A member that gave up during a vote may be one step behind.
	best := slices.MaxFunc(all, func(a, b memberInfo) int {
		return cmp.Or(cmp.Compare(a.holds, b.holds), cmp.Compare(a.steps, b.steps))
	})
	if best.holds == noState {
		return errStateLost
	}
	source := slices.IndexFunc(all, func(i memberInfo) bool { return i.Member == best.Member })
	var lacking []int // the ranks that need the state
	g.minSize, g.maxSize = best.minSize, best.maxSize
	g.knownDoors = nil
	for rank, i := range all {
		if i.holds != currentState && rank != source {
			lacking = append(lacking, rank)
		}
		g.knownDoors = append(g.knownDoors, i.doors...)
	}
	switch {
	case g.comm.Rank() == source && lacking != nil:
		err = g.sendState(ctx, lacking)
	case slices.Contains(lacking, g.comm.Rank()):
		err = g.receiveState(ctx, source)
		if err == nil {
			g.setSteps(best.steps)
		}
	}
	if err != nil {
		return err
	}
	g.holds = currentState
	g.beginGeneration(best.group, all)

	// Those that leave stay until the newcomers have loaded the state, or have failed to.
	if lacking != nil && slices.ContainsFunc(all, func(i memberInfo) bool { return i.leaving }) {
		if err := g.comm.Do(ctx, tutti.Barrier()); err != nil {
			return err
		}
	}
	g.synced = true
	g.hasSuccessor = slices.ContainsFunc(all, func(i memberInfo) bool { return !i.leaving })
	if !g.leaving {
		g.reportChange(all)
	}
	return nil
}

// beginGeneration moves on to the group's next generation, opens the door, and updates this member's record. The
// member must have the state.
func (g *Group) beginGeneration(group uint64, all []memberInfo) {
	s := membership{group: group}
	if g.comm.Rank() == 0 {
		s.members = make(map[uint64]bool)
	}
	for _, i := range all {
		s.generation = max(s.generation, i.generation+1)
		if s.members != nil {
			s.members[i.token] = true
		}
		if i.hasSpares {
			g.sawSpare = time.Now()
		}
	}
	g.id, g.generation = s.group, s.generation
	g.door.open(g.knownDoors)
	if g.registration != nil {
		g.registration.update(s)
	}
}

// allGatherByOr fills in the other ranks' parts of a buffer, which must be zero. It uses an AllReduce, since an
// AllGather may need a link to every host.
func allGatherByOr[S []byte | []int](ctx context.Context, c *tutti.Comm, parts S) error {
	return c.Do(ctx, tutti.AllReduce(parts, parts, tutti.Or))
}

// exchangeInfo returns every rank's memberInfo, by rank.
func exchangeInfo(ctx context.Context, c *tutti.Comm, own memberInfo) ([]memberInfo, error) {
	src := wire.Append(nil, &own)
	lengths := make([]int, c.Size())
	lengths[c.Rank()] = len(src)
	if err := allGatherByOr(ctx, c, lengths); err != nil {
		return nil, err
	}
	dst := make([]byte, sum(lengths))
	copy(dst[sum(lengths[:c.Rank()]):], src)
	if err := allGatherByOr(ctx, c, dst); err != nil {
		return nil, err
	}
	all := make([]memberInfo, c.Size())
	reader := bytes.NewReader(dst)
	for rank := range all {
		if err := wire.Read(reader, &all[rank]); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

// stateHeader returns the message that precedes a state: its length, and then its hash.
func stateHeader(state []byte) []byte {
	hash := sha256.Sum256(state)
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(state))), hash[:]...)
}

func (g *Group) sendState(ctx context.Context, ranks []int) error {
	var err error
	state := g.lastState
	if state == nil {
		state, err = g.config.State.MarshalBinary()
	}
	header := stateHeader(state)
	if err != nil {
		// A header of zeros fails the newcomers. To fail this member instead could cost the group its state.
		g.settings.Log.Warn("tutti: cannot save the state for newcomers", "error", err)
		state = nil
		clear(header)
	}
	var sends []tutti.Op
	for _, rank := range ranks {
		sends = append(sends, tutti.Send(header, rank, 0), tutti.Send(state, rank, 0))
	}
	streamed, isStreamed := g.config.State.(StreamedState)
	if sent := g.comm.Do(ctx, sends...); sent != nil || err != nil || !isStreamed {
		return sent
	}
	return streamed.SendTo(ctx, g.comm, ranks)
}

func (g *Group) receiveState(ctx context.Context, source int) error {
	header := stateHeader(nil)
	if err := g.comm.Do(ctx, tutti.Recv(header, source, 0)); err != nil {
		return err
	}
	state := make([]byte, binary.LittleEndian.Uint64(header))
	if err := g.comm.Do(ctx, tutti.Recv(state, source, 0)); err != nil {
		return err
	}
	if bytes.Equal(header, make([]byte, len(header))) {
		return fmt.Errorf("rank %d could not save the state; its log says why", source)
	}
	if !bytes.Equal(stateHeader(state), header) {
		return fmt.Errorf("the state from rank %d does not have the hash that it gave", source)
	}
	g.holds = noState // if loading fails halfway
	if err := g.config.State.UnmarshalBinary(state); err != nil {
		return fmt.Errorf("load the state: %w", err)
	}
	if streamed, ok := g.config.State.(StreamedState); ok {
		return streamed.ReceiveFrom(ctx, g.comm, source)
	}
	return nil
}

// reportChange calls OnChange, if the members differ from those that it last heard of.
func (g *Group) reportChange(all []memberInfo) {
	var members []Member
	for _, i := range all {
		members = append(members, i.Member)
	}
	except := func(these, notThose []Member) []Member {
		among := make(map[Member]bool)
		for _, m := range notThose {
			among[m] = true
		}
		return slices.DeleteFunc(slices.Clone(these), func(m Member) bool { return among[m] })
	}
	change := Change{
		Steps: g.steps, Members: slices.Clone(members), Rank: g.comm.Rank(), Took: time.Since(g.stoppedAt),
		Joined: except(members, g.members), Left: except(g.members, members),
	}
	g.members = members
	g.stoppedAt = time.Time{}
	g.watchForLateMembers()
	if g.config.OnChange != nil && len(change.Joined)+len(change.Left) > 0 {
		g.config.OnChange(change)
	}
}
