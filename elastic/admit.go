package elastic

import (
	"context"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// poll is what the members find out together before each step.
type poll struct {
	guests     []*guest // this member's, as far as there is room
	admissible int      // the number of all members' such guests
	waiting    int      // the same, with the spares
	verdict    verdict  // the gravest of any member's
}

// takePoll counts the newcomers that wait for a group of at most maxSize.
func (g *Group) takePoll(ctx context.Context, maxSize int) (p poll, err error) {
	const admissible, waiting, standingStill, givingWay = 0, 1, 2, 3
	all := g.door.waiting()
	p.guests = all[:min(len(all), max(maxSize-g.comm.Size(), 0))]
	counts := []int{admissible: len(p.guests), waiting: len(all), givingWay: 0}
	if g.listing != nil {
		switch g.listing.rivalry.verdict() {
		case standStill:
			counts[standingStill] = 1
		case giveWay:
			counts[givingWay] = 1
		}
	}
	if err := g.comm.Do(ctx, tutti.AllReduce(counts, counts, tutti.Sum)); err != nil {
		return poll{}, err
	}
	p.admissible, p.waiting = counts[admissible], counts[waiting]
	if counts[givingWay] > 0 {
		p.verdict = giveWay
	} else if counts[standingStill] > 0 {
		p.verdict = standStill
	}
	if p.waiting > 0 {
		g.sawSpare = time.Now()
	}
	return p, nil
}

// admit grows the group by the newcomers that a poll has found.
func (g *Group) admit(ctx context.Context, p poll, maxSize int) (err error) {
	size, guests := g.comm.Size(), p.guests
	g.stoppedAt = time.Now()
	counts := make([]int, size)
	counts[g.comm.Rank()] = len(guests)
	if err := fillIn(ctx, g.comm, counts); err != nil {
		return err
	}
	var id tutti.ID
	if g.comm.Rank() == 0 {
		if id, err = g.comm.GrowID(); err != nil {
			return err
		}
	}
	patience := []int64{int64(g.patience.at(time.Now()))} // rank 0's, since a recent newcomer has timed nothing
	if err := g.comm.Do(ctx, tutti.Broadcast(id[:], id[:], 0), tutti.Broadcast(patience, patience, 0)); err != nil {
		return err
	}

	// A newcomer that stops on its way in must not hold up the group for long, and one that dies not at all.
	ctx, giveUp := context.WithTimeout(ctx, time.Duration(patience[0]))
	defer giveUp()
	// The group at most doubles, which bounds the copies of the state that one member sends at a time.
	t := ticket{
		ID: id, Size: min(size+p.admissible, 2*size, maxSize), Rank: size + sum(counts[:g.comm.Rank()]),
		Group: g.id, Generation: g.generation,
	}
	for ; len(guests) > 0 && t.Rank < t.Size; guests, t.Rank = guests[1:], t.Rank+1 {
		g.door.invite(guests[0], t, giveUp)
	}
	began := time.Now()
	grown, err := g.comm.Grow(ctx, id, t.Size, tutti.Option(settings.Elastic))
	g.patience.learn(began, time.Now())
	if err != nil {
		return err
	}
	if t.Size-size == p.waiting {
		g.sawSpare = time.Time{}
	}
	g.moveTo(grown)
	return nil
}
