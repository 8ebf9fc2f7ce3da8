package status

import (
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Member is one of this process's ranks. Its functions may be called on any goroutine.
type Member struct {
	Communicator string // the communicator's name, which is the same on all its ranks
	Port         *socket.Port
	Secret       wire.Secret                     // what a client of Ask must prove; if it is zero, only AskLocally sees the rank
	Survey       func(history bool) Communicator // asks all the communicator's ranks for their reports
	Pending      func() []Pending                // lists this rank's operations in progress
	Latecomers   func() []int                    // asks all ranks which of them the others are waiting for
	Count        func(*recorder.Totals)          // adds this rank's counts
}

// process is the state of the whole process. Its mutex guards all its fields.
var process struct {
	sync.Mutex
	members   []*Member       // oldest first
	stopLocal func()          // closes the Unix socket for AskLocally; nil while that is not open
	retired   recorder.Totals // the counts of the members that have left
	events    map[Occurrence]uint64
}

// localPrefix begins the name of each process's abstract Unix socket, by which AskLocally finds it.
const localPrefix = "tutti-status-"

// Route is where a port answers Ask.
var Route = wire.Route{Purpose: wire.Status}

// Register makes a rank visible to clients and includes it in the process's counts, until leave is called.
func Register(m *Member) (leave func()) {
	process.Lock()
	defer process.Unlock()
	process.members = append(process.members, m)
	if process.stopLocal == nil {
		name := fmt.Sprintf("%s%d-%x", localPrefix, os.Getpid(), wire.Self)
		// If this fails, the job runs on, and only cannot be seen by AskLocally.
		process.stopLocal, _ = socket.ServeUser(name, func(conn net.Conn) { serveClient(conn, members()) })
	}
	openRoute(m.Port)
	return func() {
		process.Lock()
		defer process.Unlock()
		m.Count(&process.retired)
		process.members = slices.DeleteFunc(process.members, func(other *Member) bool { return other == m })
		openRoute(m.Port)
		if len(process.members) == 0 && process.stopLocal != nil {
			process.stopLocal()
			process.stopLocal = nil
		}
	}
}

// openRoute makes a port answer Ask under the secret of its newest member that has one, or not at all if there is none.
// The caller holds the process's lock.
func openRoute(at *socket.Port) {
	for _, m := range slices.Backward(process.members) {
		if m.Port == at && m.Secret.IsSet() {
			Open(at, m.Secret)
			return
		}
	}
	at.Unhandle(Route)
}

// Open makes a port answer the clients that prove a secret. They see only the members that have the same secret.
func Open(at *socket.Port, secret wire.Secret) {
	at.Handle(Route, secret, func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		serveClient(conn, slices.DeleteFunc(members(), func(m *Member) bool { return !m.Secret.Equal(secret) }))
	})
}

func members() []*Member {
	process.Lock()
	defer process.Unlock()
	return slices.Clone(process.members)
}

// BusyElsewhere returns the operation that has been pending longest in any other communicator of this process, or nil.
func BusyElsewhere(communicator string) (longest *Elsewhere) {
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

// Latecomers returns the ranks for which this process has waited in a collective for some time, by communicator.
func Latecomers(waited time.Duration) map[string][]int {
	late := make(map[string][]int)
	isOverdue := func(p Pending) bool { return p.Collective > 0 && p.Seconds >= waited.Seconds() }
	for _, m := range members() {
		if !slices.ContainsFunc(m.Pending(), isOverdue) {
			continue
		}
		if ranks := m.Latecomers(); len(ranks) > 0 {
			late[m.Communicator] = ranks
		}
	}
	return late
}
