// Package status lets a job be seen from outside: what each rank is doing, whom all are waiting for, and what it has done.
package status

import (
	"cmp"
	"slices"
	"time"
)

// Communicator is every rank's report on one. Its JSON is that of "tutti status".
type Communicator struct {
	ID    string `json:"id"`
	Ranks []Rank `json:"ranks"`
	Stall *Stall `json:"stall"`
}

// The states of a rank.
const (
	Idle    = "idle"    // in no operation
	Busy    = "busy"    // in one
	Waiting = "waiting" // in one, for a rank that has not come to it
	Failed  = "failed"  // the communicator has
	Silent  = "silent"  // it does not answer
	Gone    = "gone"    // it has closed or died
)

// Rank is one's report.
type Rank struct {
	Rank        int        `json:"rank"`
	Host        string     `json:"host"`
	Address     string     `json:"address"`
	Process     int        `json:"pid,omitempty"`
	State       string     `json:"state"`
	Detail      string     `json:"detail,omitempty"`
	Collectives uint64     `json:"collectives"` // that it has begun
	Pending     []Pending  `json:"pending"`
	Elsewhere   *Elsewhere `json:"elsewhere,omitempty"`
	Links       []Link     `json:"links"`
	Suspects    []Suspect  `json:"suspects,omitempty"`
	History     []Event    `json:"history,omitempty"`
}

// Suspect is a neighbour that a rank has not heard for long enough to warn of.
type Suspect struct {
	Rank    int     `json:"rank"`
	Seconds float64 `json:"seconds"`
	Limit   float64 `json:"limit"` // in seconds, after which it has failed
}

// Suspects returns each rank that any other suspects, in order, with the longest silence that was seen of it.
func (c *Communicator) Suspects() (all []Suspect) {
	for i := range c.Ranks {
		all = append(all, c.Ranks[i].Suspects...)
	}
	all = slices.DeleteFunc(all, func(s Suspect) bool { return s.Rank < 0 || s.Rank >= len(c.Ranks) })
	slices.SortFunc(all, func(a, b Suspect) int { return cmp.Or(a.Rank-b.Rank, cmp.Compare(b.Seconds, a.Seconds)) })
	return slices.CompactFunc(all, func(a, b Suspect) bool { return a.Rank == b.Rank })
}

// Pending is an operation that has begun and not ended.
type Pending struct {
	Operation  string  `json:"operation"`
	Collective uint64  `json:"collective,omitempty"` // its number, unless it is a message or waits for its GPU
	Peer       *int    `json:"peer,omitempty"`
	Sends      bool    `json:"sends,omitempty"`
	Tag        uint64  `json:"tag,omitempty"`
	Regroups   bool    `json:"regroups,omitempty"` // it is a call that all ranks but the excluded make
	Excluded   []int   `json:"excluded,omitempty"`
	Seconds    float64 `json:"seconds"`
}

// Elsewhere is what the process of an idle rank is doing in another communicator.
type Elsewhere struct {
	Communicator string `json:"communicator"`
	Pending
}

// Link is one to a rank on another host.
type Link struct {
	Peer       int      `json:"peer"`
	State      string   `json:"state"`
	Transport  string   `json:"transport"`
	Rails      []string `json:"rails,omitempty"`
	Recoveries int      `json:"recoveries"`
}

// Stall says whom ranks are waiting for.
type Stall struct {
	Ranks   []int   `json:"ranks"`
	Waiting int     `json:"waiting"` // how many others
	Seconds float64 `json:"seconds"`
	// Cycle says that those ranks wait for others in turn, so that no single one is to blame.
	Cycle bool `json:"cycle"`
}

// stallAfter leaves out waits that may only be an effect of asking ranks one by one.
const stallAfter = 250 * time.Millisecond

// Diagnose marks the ranks that wait, and finds those that are waited for and wait for no one.
func (c *Communicator) Diagnose() {
	var stall Stall
	var latest uint64 // of the collectives in which a rank waits
	awaited := make([]bool, len(c.Ranks))
	absent := func(r *Rank, from uint64) bool {
		return from > 0 && (r.State == Silent || r.Collectives < from && r.State != Gone)
	}
	var earliest uint64 // that all have reached
	if present := slices.DeleteFunc(slices.Clone(c.Ranks), func(r Rank) bool { return r.State == Gone }); len(present) > 0 {
		earliest = slices.MinFunc(present, func(a, b Rank) int { return cmp.Compare(a.Collectives, b.Collectives) }).Collectives
	}
	for i := range c.Ranks {
		r := &c.Ranks[i]
		for _, p := range r.Pending {
			switch {
			case p.Seconds < stallAfter.Seconds():
				continue
			case p.Peer != nil && *p.Peer != i && uint(*p.Peer) < uint(len(awaited)) && !c.Ranks[*p.Peer].exchangesWith(i, p):
				awaited[*p.Peer] = true
			case p.Regroups && c.markMissing(p, awaited):
			case p.Collective > earliest:
				latest = max(latest, p.Collective)
			default:
				continue
			}
			r.State, stall.Seconds = Waiting, max(stall.Seconds, p.Seconds)
		}
	}
	var elsewhere, late, inCycle []int
	for i := range c.Ranks {
		r := &c.Ranks[i]
		switch needed := awaited[i] || absent(r, latest); {
		case r.State == Waiting:
			if stall.Waiting++; absent(r, latest) {
				late = append(late, i)
			} else if needed {
				inCycle = append(inCycle, i)
			}
		case needed && r.Elsewhere != nil && r.Elsewhere.Seconds >= stallAfter.Seconds():
			elsewhere = append(elsewhere, i)
		case needed:
			stall.Ranks = append(stall.Ranks, i)
		}
	}
	if stall.Ranks == nil {
		stall.Ranks = elsewhere
	}
	if stall.Cycle = stall.Ranks == nil; stall.Cycle {
		if stall.Ranks = late; late == nil {
			stall.Ranks = inCycle
		}
	}
	if stall.Ranks != nil {
		c.Stall = &stall
	}
}

// markMissing marks the ranks that have yet to make a call, and reports whether there are any.
func (c *Communicator) markMissing(call Pending, awaited []bool) (some bool) {
	for i := range c.Ranks {
		made := slices.ContainsFunc(c.Ranks[i].Pending, func(p Pending) bool { return p.Operation == call.Operation })
		if _, excluded := slices.BinarySearch(call.Excluded, i); !made && !excluded && c.Ranks[i].State != Gone {
			awaited[i], some = true, true
		}
	}
	return some
}

// exchangesWith reports whether r has the other end of a rank's message under way, so that it is merely long.
func (r *Rank) exchangesWith(rank int, theirs Pending) bool {
	return slices.ContainsFunc(r.Pending, func(own Pending) bool {
		return own.Peer != nil && *own.Peer == rank && own.Sends != theirs.Sends && own.Tag == theirs.Tag
	})
}
