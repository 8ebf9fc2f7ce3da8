package status

import (
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Member is one of this process's ranks.
type Member struct {
	Communicator string
	Port         *socket.Port
	Secret       wire.Secret // that opens it to Ask; if it is zero, only AskLocally sees it
	Survey       func(history bool) Communicator
	Pending      func() []Pending
	Count        func(*recorder.Totals)
}

var process struct {
	sync.Mutex
	members   []*Member
	stopLocal func()
	retired   recorder.Totals
	events    map[Occurrence]uint64
}

const localPrefix = "tutti-status-"

// Route is where a port answers Ask.
var Route = wire.Route{Purpose: wire.Status}

// Register lets a rank be seen, until it leaves.
func Register(m *Member) (leave func()) {
	process.Lock()
	defer process.Unlock()
	if process.members = append(process.members, m); process.stopLocal == nil {
		// Without it the job only cannot be seen.
		process.stopLocal, _ = socket.ServeUser(fmt.Sprintf("%s%d-%x", localPrefix, os.Getpid(), wire.Self), func(conn net.Conn) { answer(conn, members()) })
	}
	openRoute(m.Port)
	return func() {
		process.Lock()
		defer process.Unlock()
		m.Count(&process.retired)
		process.members = slices.DeleteFunc(process.members, func(other *Member) bool { return other == m })
		if openRoute(m.Port); len(process.members) == 0 && process.stopLocal != nil {
			process.stopLocal()
			process.stopLocal = nil
		}
	}
}

// openRoute has a port take the secret of its newest rank that has one.
func openRoute(at *socket.Port) {
	for _, m := range slices.Backward(process.members) {
		if m.Port == at && m.Secret.IsSet() {
			Open(at, m.Secret)
			return
		}
	}
	at.Unhandle(Route)
}

// Open has a port show the ranks that have a secret to whoever proves it.
func Open(at *socket.Port, secret wire.Secret) {
	at.Handle(Route, secret, func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		answer(conn, slices.DeleteFunc(members(), func(m *Member) bool { return !m.Secret.Equal(secret) }))
	})
}

func members() []*Member {
	process.Lock()
	defer process.Unlock()
	return slices.Clone(process.members)
}

// Beside returns what this process has been at longest in any other communicator, or nil.
func Beside(communicator string) (longest *Elsewhere) {
	for _, m := range members() {
		if m.Communicator == communicator {
			continue
		}
		for _, p := range m.Pending() {
			if longest == nil || p.Seconds > longest.Seconds {
				longest = &Elsewhere{m.Communicator, p}
			}
		}
	}
	return longest
}

// Operations counts all that this process's ranks have had.
func Operations() recorder.Totals {
	process.Lock()
	totals, open := process.retired, slices.Clone(process.members)
	process.Unlock()
	for _, m := range open {
		m.Count(&totals)
	}
	return totals
}

// Occurrence is something that is rare enough to be counted under a lock.
type Occurrence struct{ What, Which string }

// What occurs.
const (
	Creation = "birth"    // of a communicator, by the call that made it
	Fallback = "fallback" // from a GPU, by its reason
)

// Note counts an occurrence.
func Note(what, which string) {
	process.Lock()
	defer process.Unlock()
	if process.events == nil {
		process.events = make(map[Occurrence]uint64)
	}
	process.events[Occurrence{what, which}]++
}

// Occurrences returns how often each has been noted.
func Occurrences() map[Occurrence]uint64 {
	process.Lock()
	defer process.Unlock()
	return maps.Clone(process.events)
}

// ServeMetrics is set by package metrics. It returns the address that it got.
var ServeMetrics func(address string) (string, error)

var offered sync.Map

// OfferMetrics serves at an address, unless that is empty or served. A job does not fail for want of its metrics.
func OfferMetrics(address string, log *slog.Logger) {
	if _, again := offered.LoadOrStore(address, true); again || address == "" {
		return
	}
	if ServeMetrics == nil {
		log.Warn(`tutti: TUTTI_METRICS is set, but this program does not import _ "github.com/tutti-ccl/tutti/metrics"`)
	} else if got, err := ServeMetrics(address); err != nil {
		log.Warn("tutti: cannot serve metrics", "error", err)
	} else {
		log.Info("tutti: serving metrics", "address", got)
	}
}
