package verbs

import (
	"errors"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// Config says which ports may be used, and how.
type Config struct {
	System  *System
	Devices []string // names, each with or without :port; all if nil
	GID     int      // an index in each RoCE port's table, or -1

	TrafficClass, ServiceLevel uint8
	PKeyIndex                  uint16 // in each InfiniBand port's table
	Timeout, Retries           uint8  // as ibv_modify_qp takes them

	// MaxGPUDistance is the longest path over which an adapter may use a GPU's memory. With topo.Self, none may.
	MaxGPUDistance topo.Distance
	// ProbeLimit bounds the test of a rail, which would otherwise last until its queue pair gives up.
	ProbeLimit time.Duration
}

// Provider makes one rank's streams. It implements transport.Provider and transport.Registrar.
type Provider struct {
	Config

	// GPU is the rank's GPU, or nil. It returns the same at each call, and is first called when RDMA is needed.
	GPU func() *memory.GPU
	// Claim says where the rank runs, if it has no GPU.
	Claim topo.Claim
	// InPlace lets the streams use any registered memory in place.
	InPlace bool
	// RingSize is the wanted size of each ring. It is rounded down to a power of two from minRing to maxRing.
	RingSize int
	// MaxInFlight bounds the slots of each direction, which all the streams share.
	MaxInFlight int
	// Wrap, unless it is nil, stands between each rail and its adapter.
	Wrap Wrapper

	mu     sync.Mutex // guards the rest
	slots  *slots     // nil until the first stream
	closed bool
}

// Kind implements transport.Provider.
func (p *Provider) Kind() kind.Kind { return kind.RDMA }

// Ready implements transport.Provider.
func (p *Provider) Ready() bool {
	_, err := p.scan()
	return err == nil
}

func (p *Provider) claim() topo.Claim {
	if p.GPU != nil {
		return claimOf(p.GPU())
	}
	return p.Claim
}

// ReachesGPU implements transport.Provider.
func (p *Provider) ReachesGPU() error {
	if p.GPU == nil {
		return errors.New("the rank has no GPU")
	}
	ports, err := p.scan()
	if err != nil {
		return err
	}
	for _, i := range p.assign(p.claim(), ports).Taken {
		if err := p.reachesGPU(&ports[i], p.GPU()); err != nil {
			return err
		}
	}
	return nil
}

// holdSlots returns the slots that the streams share, with a reference for the caller.
// The first call sizes them for ports of some total speed.
func (p *Provider) holdSlots(gbps int) (_ *slots, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errors.New("the rank has closed")
	}
	if p.slots == nil {
		if p.slots, err = newSlots(p.bytesInFlight(gbps)); err != nil {
			return nil, err
		}
	}
	p.slots.refs.Add(1)
	return p.slots, nil
}

// Close implements transport.Provider.
func (p *Provider) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slots != nil {
		p.slots.release()
	}
	p.slots, p.closed = nil, true
}
