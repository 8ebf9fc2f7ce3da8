package verbs

import (
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// Provider makes one rank's streams. It implements transport.Provider and transport.Registrar.
type Provider struct {
	Choice
	// RingSize is the wanted size of each ring. It is rounded down to a power of two from minRing to maxRing.
	RingSize int
	// ProbeLimit bounds the test of a rail. A queue pair whose own port is down may never give up.
	ProbeLimit time.Duration
	// Wrap, unless it is nil, stands between each rail and its adapter.
	Wrap Wrapper
}

// Kind implements transport.Provider.
func (p *Provider) Kind() kind.Kind { return kind.RDMA }

// Rails implements transport.Provider.
func (p *Provider) Rails() int {
	ports, _ := p.Ports() // there are none after an error
	return len(ports)
}

// Check opens a rail on each port, and returns what stands in the way of each, if anything.
func (c Choice) Check() (ports []Port, troubles []error, err error) {
	if ports, err = c.Ports(); err != nil {
		return nil, nil, err
	}
	s, err := newStream(maxRing)
	if err != nil {
		return nil, nil, err
	}
	defer s.Close()
	for _, p := range ports {
		r := &rail{Port: p}
		s.rails = append(s.rails, r)
		troubles = append(troubles, r.open(p.device.openOperations, s.incoming, s.outgoing))
	}
	return ports, troubles, nil
}

// Usable returns nil if Check finds a port with nothing in its way.
func (c Choice) Usable() error {
	_, troubles, err := c.Check()
	if err != nil || slices.Contains(troubles, nil) {
		return err
	}
	return troubles[0]
}
