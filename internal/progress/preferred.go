package progress

import (
	"slices"
	"sync"
	"sync/atomic"
)

// PreferredCPU is the CPU that a rank keeps to when oversubscribed ranks are spread evenly over their CPUs.
type PreferredCPU struct {
	CPU     int
	Sharers []int // the other ranks that prefer this CPU
	Among   int   // the number of ranks that were spread
}

// preference has a process keep to one CPU, although each of its communicators prefers another. The communicator that
// spread the most ranks decides, or the oldest of those, since the parts of a split one would each fill the same CPUs first.
type preference struct {
	mu     sync.Mutex
	wanted []*PreferredCPU // guarded by mu
	cpu    atomic.Int64    // written under mu
}

var processPreference preference

func (p *preference) add(preferred *PreferredCPU) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted = append(p.wanted, preferred)
	p.choose()
}

func (p *preference) remove(preferred *PreferredCPU) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted = slices.DeleteFunc(p.wanted, func(other *PreferredCPU) bool { return other == preferred })
	p.choose()
}

func (p *preference) choose() {
	if len(p.wanted) > 0 {
		widest := slices.MaxFunc(p.wanted, func(a, b *PreferredCPU) int { return a.Among - b.Among })
		p.cpu.Store(int64(widest.CPU))
	}
}
