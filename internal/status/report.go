package status

import (
	"cmp"
	"slices"
)

// Communicator is a survey: the reports of all the ranks of one communicator. Its JSON is that of "tutti status".
type Communicator struct {
	ID    string `json:"id"`
	Ranks []Rank `json:"ranks"`
	Stall *Stall `json:"stall"`
}

// The states of a rank.
const (
	Idle    = "idle"    // it is in no operation
	Busy    = "busy"    // it is in an operation
	Waiting = "waiting" // it is in an operation to which another rank has not come
	Failed  = "failed"  // its communicator has failed
	Silent  = "silent"  // it does not answer
	Gone    = "gone"    // it has closed or died
)

// Rank is one rank's report.
type Rank struct {
	Rank        int        `json:"rank"`
	Host        string     `json:"host"`
	Address     string     `json:"address"`
	Process     int        `json:"pid,omitempty"`
	State       string     `json:"state"`
	Detail      string     `json:"detail,omitempty"`
	Collectives uint64     `json:"collectives"` // how many it has begun
	Pending     []Pending  `json:"pending"`
	Elsewhere   *Elsewhere `json:"elsewhere,omitempty"`
	Links       []Link     `json:"links"`
	Suspects    []Suspect  `json:"suspects,omitempty"`
	History     []Event    `json:"history,omitempty"`
}

// Suspect is a neighbour from which a rank has heard nothing for long enough to warn of it.
type Suspect struct {
	Rank    int     `json:"rank"`
	Seconds float64 `json:"seconds"`
	Limit   float64 `json:"limit"` // the silence limit, in seconds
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
	Regroups   bool    `json:"regroups,omitempty"` // it makes a new communicator, and all ranks but Excluded must call it
	Excluded   []int   `json:"excluded,omitempty"`
	Seconds    float64 `json:"seconds"`
}

// Elsewhere is what the process of an idle rank is doing in another communicator.
type Elsewhere struct {
	Communicator string `json:"communicator"`
	Pending
}

// Link describes a link to a rank on another host.
type Link struct {
	Peer       int      `json:"peer"`
	State      string   `json:"state"`
	Transport  string   `json:"transport"`
	Rails      []string `json:"rails,omitempty"`
	Recoveries int      `json:"recoveries"`
}

// Stall names the ranks that the others are waiting for.
type Stall struct {
	Ranks   []int   `json:"ranks"`
	Waiting int     `json:"waiting"` // the number of ranks that wait
	Seconds float64 `json:"seconds"`
	// Cycle says that those ranks wait for others in turn, so that no single one is to blame.
	Cycle bool `json:"cycle"`
}
