package transport

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Offers lets the ranks of a host read each other's buffers in place, for one collective at a time. Ranks are numbered within the host.
//
// For each call that could be zero-copy, every rank either offers its buffers or declines. A rank that declines goes on at once, through
// the staging buffer. A rank that offers waits for the answers of all, and follows the same way unless all have offered.
// If all have, each rank reads what it needs, and then waits until the others have too.
type Offers interface {
	// Offer offers this rank's buffers, of which either may be empty. If they are not in shareable memory, it declines and reports false.
	Offer(signature *wire.Signature, src, dst []byte, inPlace bool) bool

	// Decline says that this rank offers nothing for the collective with that number.
	Decline(seq uint64)

	// Settle follows an Offer. It returns the rank that it waits for, or else Anyone and the outcome, which is nil unless all have offered.
	Settle() (all *Mapped, awaited int)

	// Withdrawn returns a rank that has taken back its buffers, or Anyone. Unless it returns Anyone, what this rank has read is not valid.
	Withdrawn() (rank int)

	// Finish says that this rank reads no more. It returns a rank that may still read, or Anyone.
	Finish() (awaited int)

	// CountChunk says that this rank has read another part of a long call. Chunks returns how many the whole host has read, so that
	// a rank which only waits can tell that its call moves.
	CountChunk()
	Chunks() uint64

	// Desert says that a rank of the host has left. This rank lets go of its peers' memory, as soon as no call is open.
	Desert()

	// Withdraw takes back the buffers of an unfinished call, if there is one. No call may follow it.
	Withdraw()
}

// Mapped is what all the ranks of a host have offered. It is valid until the call has finished.
type Mapped struct {
	Ranks   []MappedRank
	InPlace bool // some rank's destination overlaps its source
}

// MappedRank is one rank's offer, with the addresses that its buffers have in this process.
type MappedRank struct {
	Src, Dst unsafe.Pointer
	Factor   float64 // in a ScaledSum
}
