package status

import (
	"slices"
	"time"
)

// stallAfter is the shortest wait that counts. A shorter one may only be an effect of asking the ranks one by one.
const stallAfter = 250 * time.Millisecond

// Diagnose marks the ranks that wait for others, and sets c.Stall to those that are to blame, if there are any.
func (c *Communicator) Diagnose() {
	waits := c.markWaiting()
	stall := Stall{Seconds: waits.longest}
	var (
		stragglers []int // are waited for, and wait for no one
		elsewhere  []int // are waited for, and are held up in another communicator
		late       []int // wait, and have not reached a collective in which others wait
		inCycle    []int // wait, and are waited for in some other way
	)
	for i := range c.Ranks {
		r := &c.Ranks[i]
		absent := r.isAbsentFrom(waits.latestCollective)
		needed := absent || waits.awaited[i]
		if r.State == Waiting {
			stall.Waiting++
		}
		switch {
		case !needed:
		case r.State == Waiting && absent:
			late = append(late, i)
		case r.State == Waiting:
			inCycle = append(inCycle, i)
		case r.Elsewhere != nil && r.Elsewhere.Seconds >= stallAfter.Seconds():
			elsewhere = append(elsewhere, i)
		default:
			stragglers = append(stragglers, i)
		}
	}
	switch {
	case stragglers != nil:
		stall.Ranks = stragglers
	case elsewhere != nil:
		stall.Ranks = elsewhere
	case late != nil:
		stall.Ranks = late
		stall.Cycle = true
	case inCycle != nil:
		stall.Ranks = inCycle
		stall.Cycle = true
	default:
		return
	}
	c.Stall = &stall
}

// waits sums up what the ranks of a communicator are waiting for.
type waits struct {
	awaited          []bool  // by rank: some rank waits for its message, or for it to join a change of membership
	latestCollective uint64  // the number of the latest collective in which a rank waits, or 0
	longest          float64 // in seconds
}

// markWaiting gives the state Waiting to each rank that has been in an operation for a while, if another has not come to it.
func (c *Communicator) markWaiting() waits {
	w := waits{awaited: make([]bool, len(c.Ranks))}
	begunByAll := c.collectivesBegunByAll()
	for i := range c.Ranks {
		r := &c.Ranks[i]
		for _, p := range r.Pending {
			hasPeer := p.Peer != nil && *p.Peer != i && uint(*p.Peer) < uint(len(c.Ranks))
			switch {
			case p.Seconds < stallAfter.Seconds():
				continue
			case hasPeer && !c.Ranks[*p.Peer].exchangesWith(i, p):
				w.awaited[*p.Peer] = true
			case p.Regroups && c.markMissing(p, w.awaited):
			case p.Collective > begunByAll:
				w.latestCollective = max(w.latestCollective, p.Collective)
			default:
				continue
			}
			r.State = Waiting
			w.longest = max(w.longest, p.Seconds)
		}
	}
	return w
}

// collectivesBegunByAll returns the number of collectives that every rank which is not gone has begun.
func (c *Communicator) collectivesBegunByAll() uint64 {
	var begun []uint64
	for i := range c.Ranks {
		if r := &c.Ranks[i]; r.State != Gone {
			begun = append(begun, r.Collectives)
		}
	}
	if begun == nil {
		return 0
	}
	return slices.Min(begun)
}

// isAbsentFrom reports whether r is silent or has yet to begin the collective with that number. No rank is absent from 0.
func (r *Rank) isAbsentFrom(collective uint64) bool {
	return collective > 0 && (r.State == Silent || r.Collectives < collective && r.State != Gone)
}

// markMissing marks as awaited the ranks that have yet to make a call which changes the membership. It reports whether
// there are any.
func (c *Communicator) markMissing(call Pending, awaited []bool) (some bool) {
	for i := range c.Ranks {
		made := slices.ContainsFunc(c.Ranks[i].Pending, func(p Pending) bool { return p.Operation == call.Operation })
		if _, excluded := slices.BinarySearch(call.Excluded, i); !made && !excluded && c.Ranks[i].State != Gone {
			awaited[i] = true
			some = true
		}
	}
	return some
}

// exchangesWith reports whether r has begun the other end of a rank's message. Such a message is merely long, and not
// stalled.
func (r *Rank) exchangesWith(rank int, theirs Pending) bool {
	return slices.ContainsFunc(r.Pending, func(own Pending) bool {
		return own.Peer != nil && *own.Peer == rank && own.Sends != theirs.Sends && own.Tag == theirs.Tag
	})
}
