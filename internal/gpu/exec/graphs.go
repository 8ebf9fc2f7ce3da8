package exec

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// A batch that is queued on a stream under capture does not run. Its commands become nodes of the graph, and the batch is
// kept until the graph is destroyed. Each time that a launch of the graph reaches those nodes, the engine finds the replay
// through NextReplay, and runs the batch's operations as a new request. A stream makes a replay known in one of three ways:
//
//   - A kernel on the fast path does not wait for the host, so it enters its number in a log.
//   - Any other batch that has a collective stores its number in one word. Collectives run one at a time, and this one waits for the host.
//   - A batch of messages sets a word of its own, since any number of those can be waiting.

// graphs holds what the graphs of one executor have captured.
type graphs struct {
	mu           sync.Mutex // guards the fields below
	byCapture    map[gpu.Capture]*graph
	byNumber     map[uint32]*captured // the batches that have a collective
	messages     []*captured          // the others
	nextMessages int                  // where in messages the next search for a replay begins
	numbered     uint32
	announced    *gpu.Block // pinned memory for the one word; nil while there is no graph
	destroyed    []*graph   // those that the progress thread has yet to let go of
	followed     bool       // the engine is looking for replays, or has been asked to
}

type graph struct {
	capture gpu.Capture
	batches []*captured
}

// captured is a batch in a graph.
type captured struct {
	*batch
	checked []operation.Checked
	number  uint32        // 0 if it has no collective
	timeout time.Duration // of each replay, or 0
}

func (g *graphs) any() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.byCapture) > 0
}

func (g *graphs) announcement() *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(unsafe.SliceData(g.announced.Bytes)))
}

// capture adds some operations to the graph that their stream is being captured into.
// It waits for the host-driven batches first, since a replay could overtake those.
func (x *Executor) capture(ctx context.Context, ops []deviceOp, q *gpu.Queueing, capture gpu.Capture) error {
	if err := x.mode.acquire(ctx, streamOrdered); err != nil {
		return err
	}
	defer x.mode.release()
	x.submitMu.Lock()
	defer x.submitMu.Unlock()
	if err := x.checkUsable(); err != nil {
		return err
	}
	into, err := x.graphOf(capture, q.Stream)
	if err != nil {
		return err
	}
	add := func(b *batch) error { return b.submit(q.Stream, x.keep(b, into, q.ReplayTimeout)) }
	if x.takesFastPath(ops) {
		return x.betweenOthers(q, func() (err error) {
			for i := 0; i < len(ops) && err == nil; i++ {
				err = add(&batch{executor: x, ops: ops[i : i+1], mode: replayed})
			}
			return err
		})
	}
	slot, err := x.device.AcquireCapturedSlot()
	if err != nil {
		return err
	}
	b := &batch{executor: x, ops: ops, mode: replayed}
	if err := b.build(q.Stream, slot); err != nil {
		return err
	}
	return x.betweenOthers(q, func() error { return add(b) })
}

// graphOf returns the entry of a capture, which it makes for the first operation there. The caller holds submitMu.
func (x *Executor) graphOf(capture gpu.Capture, stream gpu.Stream) (*graph, error) {
	g := &x.graphs
	g.mu.Lock()
	found := g.byCapture[capture]
	g.mu.Unlock()
	if found != nil {
		return found, nil
	}
	word, err := x.device.Borrow(4)
	if err != nil {
		return nil, err
	}
	made := &graph{capture: capture}
	if err = x.addUser(); err == nil {
		if err = x.device.OnGraphDestroyed(stream, func() { x.graphDestroyed(made) }); err != nil {
			x.dropUser()
		}
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	if err != nil || g.announced != nil {
		x.device.Return(word)
	} else {
		g.announced, g.byCapture, g.byNumber = word, make(map[gpu.Capture]*graph), make(map[uint32]*captured)
		g.announcement().Store(0)
	}
	if err != nil {
		return nil, err
	}
	g.byCapture[capture] = made
	return made, nil
}

// keep makes a batch part of a graph, and returns how its commands must lie there.
func (x *Executor) keep(b *batch, into *graph, timeout time.Duration) gpu.Placement {
	c := &captured{batch: b, timeout: timeout}
	for i := range b.ops {
		c.checked = append(c.checked, b.ops[i].Checked)
	}
	placement := gpu.Placement{Capture: into.capture}
	g := &x.graphs
	g.mu.Lock()
	into.batches = append(into.batches, c)
	if b.hasCollective() {
		g.numbered++
		c.number = g.numbered
		g.byNumber[c.number] = c
		placement.Announce, placement.AnnounceAs = g.announced.At, c.number
	} else {
		g.messages = append(g.messages, c)
	}
	followed := g.followed
	g.followed = true
	g.mu.Unlock()
	if !followed {
		x.config.Follow((*replayer)(x))
	}
	return placement
}

// graphDestroyed runs on a thread of the driver's.
func (x *Executor) graphDestroyed(destroyed *graph) {
	g := &x.graphs
	g.mu.Lock()
	defer g.mu.Unlock()
	g.destroyed = append(g.destroyed, destroyed)
	if !g.followed {
		x.forgetDestroyed()
	}
}

// forgetDestroyed gives back all that the destroyed graphs had. No replay of theirs may be left to follow. The caller holds graphs.mu.
func (x *Executor) forgetDestroyed() {
	g := &x.graphs
	for _, destroyed := range g.destroyed {
		gone := make(map[*captured]bool)
		for _, c := range destroyed.batches {
			gone[c] = true
			delete(g.byNumber, c.number)
			if c.worker != nil {
				c.worker.Retire()
			}
		}
		g.messages = slices.DeleteFunc(g.messages, func(c *captured) bool { return gone[c] })
		delete(g.byCapture, destroyed.capture)
		x.dropUser()
	}
	g.destroyed = nil
	if len(g.byCapture) == 0 && g.announced != nil {
		x.device.Return(g.announced)
		g.announced = nil
	}
}
