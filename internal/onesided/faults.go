package onesided

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

// Fault injection wraps a link's connection when it is made, and leaves the data path as it is.
// Package network wraps remote connections, and this file wraps local ones.

// faults returns this end's place in the fault rules.
func (s *linkSetup) faults() inject.Site {
	return inject.Site{Set: s.agent.values.Faults, Rank: s.rank(), Log: s.agent.values.Log}
}

// withFaults returns a connection in shared memory on which the fault rules strike, if there are any.
func withFaults(conn *shm.Conn, site inject.Site, wake func()) transport.Vectored {
	if site.Set == nil {
		return conn
	}
	faulty := new(faultyConn)
	injector := &inject.Shm{Site: site, Wake: wake, Break: func() { faulty.err = inject.ErrInjected }}
	faulty.Vectored = injector.Conn(conn, 1-site.Rank)
	return faulty
}

// faultyConn fails for good after an injected reset, since shared memory has no other path to recover on.
type faultyConn struct {
	transport.Vectored
	err error // written by the progress thread, within a send
}

func (c *faultyConn) Err() error { return errors.Join(c.Vectored.Err(), c.err) }
