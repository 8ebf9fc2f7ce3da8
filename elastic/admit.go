package elastic

import (
	"context"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// pollResult is what the members find out together before each step.
type pollResult struct {
	newcomers  []*newcomer // those on this member's wait list, as far as the group has room
	admissible int         // the number of such newcomers at all members
	waiting    int         // the number on all wait lists, spares included
	action     action      // the most severe that any member asks for
}

// poll counts the newcomers that wait for a group of at most maxSize. It costs one small AllReduce.
func (g *Group) poll(ctx context.Context, maxSize int) (p pollResult, err error) {
	const admissible, waiting, pausing, stopping = 0, 1, 2, 3 // indices into counts
	all := g.door.waiting()
	room := max(maxSize-g.comm.Size(), 0)
	p.newcomers = all[:min(len(all), room)]
	counts := []int{admissible: len(p.newcomers), waiting: len(all), stopping: 0}
	if g.registration != nil {
		switch g.registration.splitBrain.action() {
		case pauseSteps:
			counts[pausing] = 1
		case stopGroup:
			counts[stopping] = 1
		}
	}
	if err := g.comm.Do(ctx, tutti.AllReduce(counts, counts, tutti.Sum)); err != nil {
		return pollResult{}, err
	}
	p.admissible, p.waiting = counts[admissible], counts[waiting]
	if counts[stopping] > 0 {
		p.action = stopGroup
	} else if counts[pausing] > 0 {
		p.action = pauseSteps
	}
	if p.waiting > 0 {
		g.sawSpare = time.Now()
	}
	return p, nil
}

// admit grows the group by the newcomers that a poll has found. Each member assigns ranks to those on its own wait
// list, following the ones that lower ranks assign.
func (g *Group) admit(ctx context.Context, p pollResult, maxSize int) (err error) {
	g.stopWatch() // It must not shut the door while ranks are assigned there. No program can hold up what follows.
	size := g.comm.Size()
	g.stoppedAt = time.Now()
	counts := make([]int, size)
	counts[g.comm.Rank()] = len(p.newcomers)
	if err := allGatherByOr(ctx, g.comm, counts); err != nil {
		return err
	}
	var id tutti.ID
	if g.comm.Rank() == 0 {
		if id, err = g.comm.GrowID(); err != nil {
			return err
		}
	}
	// All use rank 0's timeout, since a member that has just joined has timed no change of membership.
	timeout := []int64{int64(g.admission.at(time.Now()))}
	if err := g.comm.Do(ctx, tutti.Broadcast(id[:], id[:], 0), tutti.Broadcast(timeout, timeout, 0)); err != nil {
		return err
	}

	// A newcomer that stops on its way in must not hold up the group for long, and one that dies not at all.
	ctx, giveUp := context.WithTimeout(ctx, time.Duration(timeout[0]))
	defer giveUp()
	// The group at most doubles, which bounds the copies of the state that one member sends at a time.
	assignment := joinReply{
		ID: id, Size: min(size+p.admissible, 2*size, maxSize), Rank: size + sum(counts[:g.comm.Rank()]),
		Group: g.id, Generation: g.generation,
	}
	for _, n := range p.newcomers {
		if assignment.Rank >= assignment.Size {
			break
		}
		g.door.assign(n, assignment, giveUp)
		assignment.Rank++
	}
	began := time.Now()
	grown, err := g.comm.Grow(ctx, id, assignment.Size, tutti.Option(settings.Elastic))
	g.admission.observe(began, time.Now())
	if err != nil {
		return err
	}
	if assignment.Size-size == p.waiting { // no spare is left
		g.sawSpare = time.Time{}
	}
	g.switchTo(grown)
	return nil
}
