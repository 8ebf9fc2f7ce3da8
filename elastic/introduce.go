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

// holding says what a member's state is worth.
type holding uint8

const (
	nothing holding = iota
	initial         // a founder's own, which may differ from the next one's
	current
)

var errStateLost = errors.New("every member that had the state is gone")

// introduction is what each member tells the others on a new communicator.
type introduction struct {
	Member
	doors             []string // all the addresses of its door
	token             uint64   // of its record in the directory
	holds             holding
	steps             uint64
	group, generation uint64
	minSize, maxSize  int
	leaving           bool // it is here only to see that the state is not lost
	hasSpares         bool // at its door
}

func (i *introduction) Fields(c *wire.Codec) {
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

func (g *Group) introduction() introduction {
	own := introduction{
		Member: g.self, doors: g.door.addresses, holds: g.holds, steps: g.steps, group: g.id, generation: g.generation,
		minSize: g.minSize, maxSize: g.maxSize, leaving: g.leaving, hasSpares: len(g.door.waiting()) > 0,
	}
	if g.listing != nil {
		own.token = g.listing.token
	}
	return own
}

// introduce finds out who is in the communicator, and gets the state to those that lack it.
func (g *Group) introduce(ctx context.Context) error {
	all, err := exchange(ctx, g.comm, g.introduction())
	if err != nil {
		return err
	}
	// A member that gave up during a vote may be one step behind.
	best := slices.MaxFunc(all, func(a, b introduction) int {
		return cmp.Or(cmp.Compare(a.holds, b.holds), cmp.Compare(a.steps, b.steps))
	})
	if best.holds == nothing {
		return errStateLost
	}
	source := slices.IndexFunc(all, func(i introduction) bool { return i.Member == best.Member })
	var lacking []int
	g.minSize, g.maxSize = best.minSize, best.maxSize
	g.knownDoors = nil
	for rank, i := range all {
		if i.holds != current && rank != source {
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
	g.holds = current
	g.beginGeneration(best.group, all)

	// Those that leave stay until the newcomers have loaded the state, or have failed to.
	if lacking != nil && slices.ContainsFunc(all, func(i introduction) bool { return i.leaving }) {
		if err := g.comm.Do(ctx, tutti.Barrier()); err != nil {
			return err
		}
	}
	g.introduced = true
	g.hasSuccessor = slices.ContainsFunc(all, func(i introduction) bool { return !i.leaving })
	if !g.leaving {
		g.report(all)
	}
	return nil
}

// beginGeneration makes this member, which has the state, known to newcomers.
func (g *Group) beginGeneration(group uint64, all []introduction) {
	s := standing{group: group}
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
	if g.listing != nil {
		g.listing.update(s)
	}
}

// fillIn fetches the other ranks' parts of a buffer, which are zero. An AllGather may take a link to every host.
func fillIn[S []byte | []int](ctx context.Context, c *tutti.Comm, parts S) error {
	return c.Do(ctx, tutti.AllReduce(parts, parts, tutti.Or))
}

func exchange(ctx context.Context, c *tutti.Comm, own introduction) ([]introduction, error) {
	src, lengths := wire.Append(nil, &own), make([]int, c.Size())
	lengths[c.Rank()] = len(src)
	if err := fillIn(ctx, c, lengths); err != nil {
		return nil, err
	}
	dst, all := make([]byte, sum(lengths)), make([]introduction, c.Size())
	copy(dst[sum(lengths[:c.Rank()]):], src)
	err := fillIn(ctx, c, dst)
	for rank, reader := 0, bytes.NewReader(dst); rank < len(all) && err == nil; rank++ {
		err = wire.Read(reader, &all[rank])
	}
	return all, err
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

// label goes ahead of a state: its length, and then its hash.
func label(state []byte) []byte {
	hash := sha256.Sum256(state)
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(state))), hash[:]...)
}

func (g *Group) sendState(ctx context.Context, ranks []int) error {
	var err error
	state := g.lastState
	if state == nil {
		state, err = g.config.State.MarshalBinary()
	}
	ahead := label(state)
	if err != nil { // which should cost the newcomers their place, and not the group its state
		g.settings.Log.Warn("tutti: cannot save the state for newcomers", "error", err)
		state, ahead = nil, make([]byte, len(ahead))
	}
	var sends []tutti.Op
	for _, rank := range ranks {
		sends = append(sends, tutti.Send(ahead, rank, 0), tutti.Send(state, rank, 0))
	}
	return g.comm.Do(ctx, sends...)
}

func (g *Group) receiveState(ctx context.Context, source int) error {
	ahead := label(nil)
	if err := g.comm.Do(ctx, tutti.Recv(ahead, source, 0)); err != nil {
		return err
	}
	state := make([]byte, binary.LittleEndian.Uint64(ahead))
	if err := g.comm.Do(ctx, tutti.Recv(state, source, 0)); err != nil {
		return err
	}
	if bytes.Equal(ahead, make([]byte, len(ahead))) {
		return fmt.Errorf("rank %d could not save the state; its log says why", source)
	}
	if !bytes.Equal(label(state), ahead) {
		return fmt.Errorf("the state from rank %d does not have the hash that it gave", source)
	}
	g.holds = nothing // if loading fails halfway
	if err := g.config.State.UnmarshalBinary(state); err != nil {
		return fmt.Errorf("load the state: %w", err)
	}
	return nil
}

func (g *Group) report(all []introduction) {
	var members []Member
	for _, i := range all {
		members = append(members, i.Member)
	}
	only := func(these, notThose []Member) []Member {
		among := make(map[Member]bool)
		for _, m := range notThose {
			among[m] = true
		}
		return slices.DeleteFunc(slices.Clone(these), func(m Member) bool { return among[m] })
	}
	change := Change{
		Steps: g.steps, Members: slices.Clone(members), Took: time.Since(g.stoppedAt),
		Joined: only(members, g.members), Left: only(g.members, members),
	}
	g.members, g.stoppedAt = members, time.Time{}
	if g.config.OnChange != nil && len(change.Joined)+len(change.Left) > 0 {
		g.config.OnChange(change)
	}
}
