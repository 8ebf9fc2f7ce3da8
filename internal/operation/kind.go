package operation

import (
	"fmt"
	"math"
)

// Kind says which operation a call is. Its value is part of the wire format.
type Kind uint8

// The kinds of operation.
const (
	None Kind = iota
	Barrier
	AllReduce
	Reduce
	Broadcast
	AllGather
	AllGatherV
	ReduceScatter
	ReduceScatterV
	AllToAll
	AllToAllV
	Gather
	GatherV
	Scatter
	ScatterV
	Send
	Recv
	Agree // moves no data, but takes a place in the history, so that a rank which waits in another call is found

	// Limit is one past the last kind.
	Limit
)

// Role says what an operation does with one of its two buffers. It reads the source and writes the destination.
type Role uint8

// The roles. RootOnly is combined with Whole or Blocked.
const (
	Unused   Role = 0
	Whole    Role = 1 << iota // the buffer is one block
	Blocked                   // the buffer has a block for each rank
	RootOnly                  // the buffer is unused on all ranks but the root
)

// traits are the properties of a kind that do not follow from its roles.
type traits uint8

const (
	reduces traits = 1 << iota
	vector
	pairwise
	pointToPoint
)

// kinds describes every kind. It has a row for every value of a Kind, so that one from the wire needs no check.
var kinds = [math.MaxUint8 + 1]struct {
	name     string
	dst, src Role
	traits   traits
}{
	None:           {"no operation", Unused, Unused, 0},
	Barrier:        {"Barrier", Unused, Unused, 0},
	AllReduce:      {"AllReduce", Whole, Whole, reduces},
	Reduce:         {"Reduce", Whole | RootOnly, Whole, reduces},
	Broadcast:      {"Broadcast", Whole, Whole | RootOnly, 0},
	AllGather:      {"AllGather", Blocked, Whole, 0},
	AllGatherV:     {"AllGatherV", Blocked, Whole, vector},
	ReduceScatter:  {"ReduceScatter", Whole, Blocked, reduces},
	ReduceScatterV: {"ReduceScatterV", Whole, Blocked, reduces | vector},
	AllToAll:       {"AllToAll", Blocked, Blocked, 0},
	AllToAllV:      {"AllToAllV", Blocked, Blocked, vector | pairwise},
	Gather:         {"Gather", Blocked | RootOnly, Whole, 0},
	GatherV:        {"GatherV", Blocked | RootOnly, Whole, vector | pairwise},
	Scatter:        {"Scatter", Whole, Blocked | RootOnly, 0},
	ScatterV:       {"ScatterV", Whole, Blocked | RootOnly, vector | pairwise},
	Send:           {"Send", Unused, Whole, pointToPoint},
	Recv:           {"Recv", Whole, Unused, pointToPoint},
	Agree:          {"Agree", Unused, Unused, 0},
}

func (k Kind) String() string {
	if k >= Limit {
		return fmt.Sprintf("operation(%d)", uint8(k))
	}
	return kinds[k].name
}

// Roles returns what a kind does with its buffers on one rank, which is the root or is not. Neither role has RootOnly set.
func (k Kind) Roles(isRoot bool) (dst, src Role) {
	return kinds[k].dst.on(isRoot), kinds[k].src.on(isRoot)
}

func (r Role) on(isRoot bool) Role {
	if r&RootOnly != 0 && !isRoot {
		return Unused
	}
	return r &^ RootOnly
}

// PointToPoint reports whether k is Send or Recv, as opposed to a collective.
func (k Kind) PointToPoint() bool { return kinds[k].traits&pointToPoint != 0 }

// MovesData reports whether k has a buffer on any rank.
func (k Kind) MovesData() bool { return kinds[k].dst|kinds[k].src != Unused }

// Rooted reports whether k has a root.
func (k Kind) Rooted() bool { return (kinds[k].dst|kinds[k].src)&RootOnly != 0 }

// Reduces reports whether k takes a reduction.
func (k Kind) Reduces() bool { return kinds[k].traits&reduces != 0 }

// Vector reports whether k takes a count for each rank, as MPI's "v" collectives do.
func (k Kind) Vector() bool { return kinds[k].traits&vector != 0 }

// Pairwise reports whether each count of a vector kind is known only to the two ranks that it concerns.
// Such a call has no Count of its own, and each of its messages carries the count of its pair.
func (k Kind) Pairwise() bool { return kinds[k].traits&pairwise != 0 }
