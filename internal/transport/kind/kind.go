// Package kind is the one table of transports: their names, their order of preference, and sets of them.
// TUTTI_TRANSPORT and fault rules are parsed from it, and ranks tell each other their transports in its terms.
//
// It imports nothing of tutti's, so that any package can name a transport without importing it. It has no state.
package kind

import (
	"fmt"
	"slices"
	"strings"
)

// Kind identifies a transport. The zero Kind is none. The numbers travel between ranks, and so belong to the wire version.
type Kind uint8

// The transports, the preferred one first. Every transport between Shm and TCP runs beside a link's TCP socket,
// and has a row in package network.
const (
	Shm Kind = iota + 1
	RDMA
	TCP
)

var table = [...]struct {
	name  string // in settings, fault rules and statistics
	title string // in sentences
}{
	Shm:  {"shm", "shared memory"},
	RDMA: {"rdma", "RDMA"},
	TCP:  {"tcp", "TCP"},
}

// All is the set of every transport.
const All Set = 1<<len(table) - 2

// Named returns the transport that has a name, or 0 if none has.
func Named(name string) Kind {
	for k := range table {
		if table[k].name == name {
			return Kind(k)
		}
	}
	return 0
}

// String returns the transport's name, as TUTTI_TRANSPORT spells it. That of the zero Kind is empty.
func (k Kind) String() string { return table[k].name }

// Title returns the transport's name as a sentence spells it.
func (k Kind) Title() string { return table[k].title }

// Set is a set of transports.
type Set uint16

// SetOf returns the set of the given transports.
func SetOf(kinds ...Kind) Set {
	var s Set
	for _, k := range kinds {
		s |= 1 << k
	}
	return s
}

// ParseSet returns the set of the named transports. There must be at least one.
func ParseSet(names []string) (Set, error) {
	if len(names) == 0 || slices.ContainsFunc(names, func(name string) bool { return Named(name) == 0 }) {
		all := All.names()
		last := len(all) - 1
		return 0, fmt.Errorf("want a list of %s and %s", strings.Join(all[:last], ", "), all[last])
	}
	var s Set
	for _, name := range names {
		s |= SetOf(Named(name))
	}
	return s, nil
}

// Has reports whether the set holds a transport.
func (s Set) Has(k Kind) bool { return s&(1<<k) != 0 }

// Without returns the set less some transports.
func (s Set) Without(kinds ...Kind) Set { return s &^ SetOf(kinds...) }

// Bypasses returns those of the set's transports that run beside a link's TCP socket. TLS does not cover them.
func (s Set) Bypasses() Set { return s.Without(Shm, TCP) }

// Kinds lists the set's transports, the preferred one first.
func (s Set) Kinds() []Kind {
	var kinds []Kind
	for k := Shm; int(k) < len(table); k++ {
		if s.Has(k) {
			kinds = append(kinds, k)
		}
	}
	return kinds
}

// String returns the set as TUTTI_TRANSPORT spells it.
func (s Set) String() string { return strings.Join(s.names(), ",") }

func (s Set) names() []string {
	var names []string
	for _, k := range s.Kinds() {
		names = append(names, k.String())
	}
	return names
}

// Missing is a transport that a process is allowed to use, but cannot.
type Missing struct {
	Kind   Kind
	Reason string
}
