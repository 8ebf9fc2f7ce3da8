package bootstrap

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// relayDelay is how long a relay waits for more registrations, so as to send them together.
// It is short because those that the relay still holds count as absent if a rank gives up.
const relayDelay = 50 * time.Millisecond

// relay is a tree node's client of its tree parent. The node's Server hands
// it what the subtree sends, and it hands back the answer.
type relay struct {
	slot    Slot // the node's own, at its tree parent
	silence time.Duration
	dial    func(context.Context) (net.Conn, error) // reaches the tree parent
	deliver func(*answer)                           // may be called more than once, and the first call counts

	mu      sync.Mutex
	pending update // what has yet to be sent; mu guards it

	queued chan struct{} // has a value when something is pending
	flush  chan struct{} // has a value when there is no more to wait for
}

// newRelay returns the relay of the node at which first has registered.
func newRelay(first *registration, dial func(context.Context) (net.Conn, error), deliver func(*answer)) *relay {
	slot := first.Slot
	slot.Rank, slot.Node, slot.Ancestors = first.Node, treeParent(first.Node), first.Ancestors[1:]
	return &relay{
		slot: slot, silence: first.Silence, dial: dial, deliver: deliver,
		queued: make(chan struct{}, 1), flush: make(chan struct{}, 1),
	}
}

// forwardEntries queues entries for the tree parent. complete says that the whole subtree has come.
func (r *relay) forwardEntries(entries []entry, complete bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending.Entries = append(r.pending.Entries, entries...)
	signal(r.queued)
	if complete {
		signal(r.flush)
	}
}

// forwardWithdrawal sends a withdrawal to the tree parent. If that does not answer before
// the rank that withdrew would stop listening, the relay answers in its place, and names it as absent.
func (r *relay) forwardWithdrawal(w *withdrawal) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pending.Withdrawal == nil {
		r.pending.Withdrawal = w
	}
	signal(r.queued)
	signal(r.flush)

	abort := AbortError{Notice: w.Parent, OfParent: true}
	if w.Parent == nil {
		abort = AbortError{Notice: &failure.Notice{Cause: w.Cause, Rank: w.Rank, Detail: w.Detail, Absent: []int{r.slot.Node}}}
	}
	time.AfterFunc(withdrawalWait/2, func() { r.deliver(&answer{AbortError: abort}) })
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// run registers at the tree parent, and delivers its answer. ctx must end once any answer has been delivered.
func (r *relay) run(ctx context.Context) {
	var sending sync.WaitGroup
	defer sending.Wait()
	var peers topo.PeerTable
	conn, err := r.dial(ctx)
	if err == nil {
		sending.Go(func() { r.send(ctx, conn) })
		wait := quietWait(r.silence)
		wait.Dial = r.dial
		err = socket.WithContext(ctx, conn, func() (err error) {
			peers, err = awaitPeers(conn, r.slot, wait)
			return err
		})
		_ = conn.Close()
	}
	final := answer{Peers: peers} // if it stays empty, the subtree's ranks find the rendezvous gone
	if abort, ok := errors.AsType[*AbortError](err); ok {
		final.AbortError = *abort
	}
	r.deliver(&final)
}

// send writes what is pending, first as a registration and then as updates. It ignores errors, which the reader meets too.
func (r *relay) send(ctx context.Context, conn net.Conn) {
	for registered := false; ; registered = true {
		select {
		case <-r.queued:
		case <-ctx.Done():
			return
		}
		select {
		case <-r.flush:
		case <-time.After(relayDelay):
		}
		u := r.takePending()
		if !registered {
			_ = wire.Write(conn, &registration{Slot: r.slot, Silence: r.silence, Entries: u.Entries})
			u.Entries = nil
		}
		if u.Entries != nil || u.Withdrawal != nil {
			_ = wire.Write(conn, &u)
		}
	}
}

func (r *relay) takePending() update {
	r.mu.Lock()
	defer r.mu.Unlock()
	u := r.pending
	r.pending = update{}
	return u
}
