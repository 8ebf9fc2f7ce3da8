package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
)

// nanoseconds is an estimate. It only has to put the algorithms in the right order.
type nanoseconds = int64

// Fixed costs, and costs per KiB.
const (
	linkLatency nanoseconds = 10_000 // from a send until its receiver sees it
	linkMessage nanoseconds = 5_000  // of the sender's time
	linkKiB     nanoseconds = 300

	boardLatency nanoseconds = 150   // from a publication until another core sees it
	boardTurn    nanoseconds = 1_500 // to switch a core from one rank to the next
	boardKiB     nanoseconds = 40    // to read or write
)

// sending is the time that one rank takes to send that many messages of a size.
func sending(messages, size int) nanoseconds {
	return int64(messages) * (linkMessage + int64(size)*linkKiB>>10)
}

// touching is the time that one rank takes to go through memory.
func touching(size int) nanoseconds { return int64(size) * boardKiB >> 10 }

// together is how long work takes when every rank does it at once.
func (t *builder) together(work nanoseconds) nanoseconds { return work * int64(t.RanksPerCore) }

// hop is the time lost while a message travels. A crowded core has other ranks to run meanwhile.
func (t *builder) hop() nanoseconds { return linkLatency / int64(t.RanksPerCore) }

// oneHop is the time in which each rank trades a block with every other host.
func (t *builder) oneHop(block int) nanoseconds {
	return t.hop() + t.together(sending(len(t.Hosts)-1, block))
}

// meeting is the time until all the ranks of a host have seen each other publish.
func (t *builder) meeting() nanoseconds { return boardLatency + int64(t.RanksPerCore-1)*boardTurn }

// gainsFromSingleCopy reports whether the ranks of one host should read each other's buffers, in place of the
// board. They then act as hosts do, with "direct", which adds in the same order and so gives the same bits.
//
// Below some size the system call costs more than the second copy, and so does the sender's wait for a reader that has
// no core. Above another, the data comes from main memory, where the board's copies stay in the cache and its
// stores go past it. And among many ranks, all read one copy on the board.
func (b *builder) gainsFromSingleCopy() bool {
	ranks, size := b.Size(), b.bytes()
	if len(b.Hosts) > 1 || ranks == 1 || size < 16<<10 || b.RanksPerCore > 1 && size < 128<<10 {
		return false
	}
	switch b.Kind {
	case operation.Reduce: // a longer one keeps both cores busy on the board
		return ranks == 2 && size <= 256<<10
	case operation.AllReduce, operation.ReduceScatter:
		return ranks == 2 && size <= 1<<20
	case operation.Broadcast:
		return ranks <= 4 && size <= 4<<20
	case operation.AllGather, operation.AllToAll:
		return ranks <= 4 && size*ranks <= 8<<20
	}
	return false
}
