package tutti

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// maxGraves bounds how many closed communicators still answer.
const maxGraves = 64

// lineage is what a rank's communicator shares with its ancestors and descendants.
// While any of them is open, a closed one still tells the ranks that it evicted so.
type lineage struct {
	mu     sync.Mutex
	living int
	graves []grave
}

// grave is the route at which a closed communicator was watched, and its use of the port.
type grave struct {
	port  *socket.Port
	route wire.Route
}

func (g grave) close() {
	g.port.Unhandle(g.route)
	g.port.Close()
}

func (l *lineage) enter() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.living++
}

// bury takes over a grave, and answers there with the epitaph if there is one.
func (l *lineage) bury(g grave, secret wire.Secret, epitaph []byte) {
	if epitaph == nil {
		g.close()
		return
	}
	g.port.Handle(g.route, secret, func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(epitaph)
		_ = conn.(interface{ CloseWrite() error }).CloseWrite()
		_, _ = io.Copy(io.Discard, conn) // closing with unread data could discard the answer
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.graves = append(l.graves, g); len(l.graves) > maxGraves {
		l.graves[0].close()
		l.graves = l.graves[1:]
	}
}

func (l *lineage) leave() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.living--; l.living == 0 {
		for _, g := range l.graves {
			g.close()
		}
		l.graves = nil
	}
}
