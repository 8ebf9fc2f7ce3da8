package p2p

import (
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Credit bounds the memory that unexpected messages take. Each sender starts with a window of it, and an eager message
// costs the room that it would take if it were unexpected. The receiver returns that once a receive has the message.

const (
	// unexpectedBudget is a rank's memory for unexpected messages, which its peers' windows share.
	unexpectedBudget = 2 << 20
	// minWindow leaves a few small messages eager, however many ranks share the budget.
	minWindow = 1 << 10
	// minRecord is the least room that an unexpected message takes. It covers the size of a Message itself.
	minRecord = 256
)

func windowFor(ranks int) int { return max(unexpectedBudget/max(ranks-1, 1), minWindow) }

// sizeClass returns the logarithm of the room that an unexpected message of that size takes.
func sizeClass(size int) int { return bits.Len(uint(max(size, minRecord) - 1)) }

func roomFor(size int) int { return 1 << sizeClass(size) }

// cost returns the credit that an eager message takes. A collective's transfer takes enough to keep a rank that only
// sends within operation.MaxLead calls of its receiver, so that their call histories can still be compared.
func (p *peer) cost(h *wire.Header, size int) int {
	if h.Kind.PointToPoint() {
		return roomFor(size)
	}
	return max(roomFor(size), p.window/operation.MaxLead)
}

// completeEager completes a receive that has the data of an eager message, whose credit is then owed to the sender.
func (p *peer) completeEager(recv *Message) {
	p.owed += p.cost(&recv.Header, len(recv.Data))
	p.complete(recv)
}

// returnCredit sends what is owed, once that is worth a frame.
func (p *peer) returnCredit() {
	if p.owed < p.window/4 {
		return
	}
	p.control = wire.Header{Frame: wire.Credit}
	p.control.Count = int64(p.owed)
	if p.send(&p.control, nil) {
		p.owed = 0
	}
}

// unexpectedPool recycles the records in which messages are buffered. Credit keeps eager messages within the budget.
// An RTS takes no credit, so a flood of them can exceed it, and the excess is then left to the garbage collector.
type unexpectedPool struct {
	free [bits.UintSize]queue // by size class
	made int                  // bytes in all records, free or not
	idle int                  // bytes in the free ones
}

func (pool *unexpectedPool) get(header *wire.Header, size int) *Message {
	if free := &pool.free[sizeClass(size)]; free.head != nil {
		m := free.pop()
		m.Header = *header
		m.Data = m.Data[:size]
		pool.idle -= cap(m.Data)
		return m
	}
	if pool.made-pool.idle > unexpectedBudget && size <= maxInRTS {
		return &Message{Header: *header, Data: make([]byte, size)} // it will not be used again, so it needs no spare room
	}
	pool.made += roomFor(size)
	if pool.made > unexpectedBudget {
		*pool = unexpectedPool{made: pool.made - pool.idle} // the free records of other sizes make room
	}
	return &Message{Header: *header, Data: make([]byte, size, roomFor(size))}
}

func (pool *unexpectedPool) put(m *Message) {
	room := cap(m.Data)
	switch {
	case room < minRecord: // it was never counted
	case pool.made > 2*unexpectedBudget:
		pool.made -= room
	default:
		pool.idle += room
		pool.free[sizeClass(room)].push(m)
	}
}
