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
	holds            holding
	steps            uint64
	minSize, maxSize int
}

func (i *introduction) Fields(c *wire.Codec) {
	c.String(&i.Name)
	c.String(&i.Door)
	wire.Number(c, &i.id)
	wire.Number(c, &i.holds)
	wire.Number(c, &i.steps)
	wire.Number(c, &i.minSize)
	wire.Number(c, &i.maxSize)
}

// introduce finds out who is in the communicator, and gets the state to those that lack it.
func (g *Group) introduce(ctx context.Context) error {
	all, err := exchange(ctx, g.comm, introduction{g.self, g.holds, g.steps, g.minSize, g.maxSize})
	if err != nil {
		return err
	}
	best := slices.MaxFunc(all, func(a, b introduction) int { return cmp.Compare(a.holds, b.holds) })
	if best.holds == nothing {
		return errStateLost
	}
	source := slices.Index(all, best)
	var lacking []int
	var members []Member
	g.minSize, g.maxSize = best.minSize, best.maxSize
	for rank, i := range all {
		if i.holds != current && rank != source {
			lacking = append(lacking, rank)
		}
		members = append(members, i.Member)
	}
	switch {
	case g.comm.Rank() == source && lacking != nil:
		err = g.sendState(ctx, lacking)
	case slices.Contains(lacking, g.comm.Rank()):
		err = g.receiveState(ctx, source)
	}
	if err != nil {
		return err
	}
	g.holds, g.steps, g.introduced = current, best.steps, true
	g.door.open()
	g.report(members)
	return nil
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
	state, err := g.config.State.MarshalBinary()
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

func (g *Group) report(members []Member) {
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
	if g.members, g.stoppedAt = members, (time.Time{}); g.config.OnChange != nil && len(change.Joined)+len(change.Left) > 0 {
		g.config.OnChange(change)
	}
}
