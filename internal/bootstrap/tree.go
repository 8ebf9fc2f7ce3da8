package bootstrap

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// The ranks of a child register in a tree, so that none has to hear from all. A node of the tree is a rank whose
// number ends in zeros, in base fanIn. Its subtree is the ranks whose numbers differ from its own only in those digits.
// Rank 0 is the root, and decides. Every other node relays its subtree's registrations to its tree parent, and the answer back.

// fanIn keeps the tree of the largest communicator to four levels, and a node to 15 connections for each level.
const fanIn = 16

// subtreeSize returns how many ranks, from a rank on, register through it. It is 1 for a rank that is no node.
func subtreeSize(rank, size int) int {
	ranks := 1
	for rank%(ranks*fanIn) == 0 && rank+ranks < size {
		ranks *= fanIn
	}
	return min(ranks, size-rank)
}

// treeParent returns the node above a rank, which must not be 0.
func treeParent(rank int) int {
	unit := fanIn
	for rank%unit == 0 {
		unit *= fanIn
	}
	return rank - rank%unit
}

// connectionsAt returns how many ranks and relays register at a node, itself included.
func connectionsAt(node, size int) int {
	count := 1
	for rank := node + 1; rank < node+subtreeSize(node, size); rank += subtreeSize(rank, size) {
		count++
	}
	return count
}

// SlotAmong returns the slot of self among members, which are the parent's ranks that are to make a child, in the child's order.
func SlotAmong(members []int, self int) Slot {
	rank := slices.Index(members, self)
	s := Slot{Rank: rank, Size: len(members), InTree: true, Node: rank}
	if rank > 0 && subtreeSize(rank, s.Size) == 1 {
		s.Node = treeParent(rank)
	}
	for node := s.Node; node > 0; {
		node = treeParent(node)
		s.Ancestors = append(s.Ancestors, members[node])
	}
	return s
}

// ChildEpoch identifies a child among its parent's children, by the call that makes it, its members and a number that
// all of them know. The epoch is part of the route on which they register, so ranks that disagree on it never meet.
func ChildEpoch(call string, number uint64, members []int) uint64 {
	return operation.MixAll(operation.Mix(hashOf(call), number), members)
}
