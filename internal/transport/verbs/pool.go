package verbs

import (
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/memory"
)

const (
	// slotSize is small enough that a copy overlaps the next slot's read and stays in the second-level cache,
	// and large enough that its work requests cost little beside the copy.
	slotSize = 128 << 10
	// bytesPerGbps is what a port sends in 80 µs. That is a round trip through a loaded fabric, with the time that the
	// two ends take to notice. It makes 4 MiB at 400 Gbit/s.
	bytesPerGbps = 10 << 10
	// usualInFlight also serves slower ports, since a rank that has gone to sleep takes longer than that to notice.
	usualInFlight = 2 << 20
	minInFlight   = 4 * slotSize
)

// bytesInFlight returns the bandwidth-delay product of ports of some total speed, in whole slots.
func (p *Provider) bytesInFlight(gbps int) int {
	most := p.MaxInFlight
	if limit, limited := p.System.MemlockLimit(); limited {
		most = min(most, int(limit/16)) // the rest is for rings, failover and other communicators
	}
	return (max(min(max(gbps*bytesPerGbps, usualInFlight), most), minInFlight) + slotSize - 1) / slotSize * slotSize
}

// slots is the memory through which a rank's streams copy the large parts that are not in registered memory.
// Each direction has a pool of its own, since two ranks whose slots were all full of sends could not receive from each other.
type slots struct {
	memory             *memory.Registered
	sending, receiving pool
	refs               atomic.Int32 // one for the provider, and one for each stream
}

func newSlots(inFlight int) (*slots, error) {
	mapped, err := mapRegistered(2 * inFlight)
	if err != nil {
		return nil, err
	}
	s := &slots{memory: mapped}
	s.refs.Store(1)
	for at := 0; at < inFlight; at += slotSize {
		s.sending.put(mapped.Bytes[at:][:slotSize:slotSize])
		s.receiving.put(mapped.Bytes[inFlight+at:][:slotSize:slotSize])
	}
	return s, nil
}

func (s *slots) release() {
	if s.refs.Add(-1) == 0 {
		unmapRegistered(s.memory)
	}
}

// pool is the free slots of one direction. It is safe for concurrent use.
type pool struct {
	mu   sync.Mutex
	free [][]byte // a stack, so that the slot which is in the cache is used first
}

// take returns a slot for a stream that holds some already, or nil. A stream may hold at most four times what is left free,
// as a port of a switch may of its buffer. So a lone stream gets most of the pool, and busy streams tend toward equal shares.
func (p *pool) take(held int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	if held >= 4*len(p.free) {
		return nil
	}
	slot := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return slot
}

func (p *pool) put(slot []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, slot[:slotSize])
}
