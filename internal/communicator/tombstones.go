package communicator

import (
	"sync"

	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/socket"
)

// maxTombstones bounds how many closed communicators still answer.
const maxTombstones = 64

// tombstones is shared by a rank's communicator with its ancestors and descendants.
// While any of them is open, a closed one still tells the ranks that it evicted so.
type tombstones struct {
	mu   sync.Mutex
	open int         // communicators that share the list
	list []tombstone // oldest first
}

// tombstone is the endpoint of a closed communicator, and its use of the port.
type tombstone struct {
	port     *socket.Port
	endpoint *liveness.Endpoint
}

func (t tombstone) close() {
	t.endpoint.Close()
	t.port.Close()
}

func (ts *tombstones) retain() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.open++
}

// add takes over a tombstone, and closes the oldest if there are too many.
func (ts *tombstones) add(t tombstone) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.list = append(ts.list, t)
	if len(ts.list) > maxTombstones {
		ts.list[0].close()
		ts.list = ts.list[1:]
	}
}

// release closes all tombstones once the last communicator that shares them has closed.
func (ts *tombstones) release() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.open--
	if ts.open > 0 {
		return
	}
	for _, t := range ts.list {
		t.close()
	}
	ts.list = nil
}
