package cuda

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// This file has the fake driver's streams, events and graphs.

// fakeCommand is a command in a stream. One on an event has the recording that it makes or waits for.
type fakeCommand struct {
	gpu.Command
	recording *atomic.Bool
}

type fakeStream struct {
	commands []fakeCommand
	graph    *fakeGraph // the one that it is being captured into
}

type fakeEvent struct {
	last  *atomic.Bool // nil until it has been recorded
	graph *fakeGraph   // set if the last recording was captured
}

// fakeGraph has the commands of all its streams in the order of their capture, which is one order that a GPU could run them in.
type fakeGraph struct {
	id          gpu.Capture
	commands    []gpu.Command
	destructors []func()
}

func (d *fakeDriver) NewStream() (gpu.Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if gpu.Stream(len(d.streams)) == gpu.PerThreadStream {
		d.streams = append(d.streams, new(fakeStream))
	}
	d.streams = append(d.streams, new(fakeStream))
	return gpu.Stream(len(d.streams) - 1), d.err
}

// threadStreams has the stream that gpu.PerThreadStream names, by the id of a thread that uses it.
var threadStreams sync.Map

func resolveStream(s gpu.Stream) gpu.Stream {
	if s != gpu.PerThreadStream {
		return s
	}
	own, _ := threadStreams.Load(syscall.Gettid())
	return own.(gpu.Stream)
}

func (d *fakeDriver) Inspect(s gpu.Stream) (gpu.Capture, error) {
	s = resolveStream(s)
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case int(s) >= len(d.streams):
		return 0, errors.New("no such stream")
	case d.streams[s].graph != nil:
		return d.streams[s].graph.id, nil
	}
	return 0, nil
}

func (d *fakeDriver) OnGraphDestroyed(s gpu.Stream, destroyed func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	graph := d.streams[s].graph
	graph.destructors = append(graph.destructors, destroyed)
	return nil
}

func (d *fakeDriver) NewEvent() (gpu.Event, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastID++
	d.events[gpu.Event(d.lastID)] = new(fakeEvent)
	return gpu.Event(d.lastID), d.err
}

func (d *fakeDriver) DestroyEvent(e gpu.Event) {
	d.calls.Add(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.events, e)
}

func (d *fakeDriver) Reached(e gpu.Event) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	last := d.events[e].last
	return last == nil || last.Load() || d.err != nil
}

func (d *fakeDriver) Order(first, then gpu.Stream) error {
	event, err := d.NewEvent()
	defer d.DestroyEvent(event)
	return errors.Join(err,
		d.Submit(first, []gpu.Command{{Kind: gpu.RecordEvent, Event: event}}),
		d.Submit(then, []gpu.Command{{Kind: gpu.WaitEvent, Event: event}}),
	)
}

func (d *fakeDriver) Submit(s gpu.Stream, commands []gpu.Command) error {
	d.driverLock.RLock()
	defer d.driverLock.RUnlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	stream := d.streams[resolveStream(s)]
	for i := 0; i < len(commands) && d.err == nil; i++ {
		c := commands[i]
		if c.Lockstep != nil {
			c.Lockstep = new(*c.Lockstep)
		}
		event := d.events[c.Event]
		if c.Kind == gpu.WaitEvent && !c.External && event.graph != nil {
			if stream.graph != nil && stream.graph != event.graph {
				return errors.New("the event was recorded in another capture")
			}
			stream.graph = event.graph
		}
		switch isEdge := event != nil && !c.External; {
		case stream.graph == nil:
			d.queue(stream, c, event)
		case !isEdge:
			stream.graph.commands = append(stream.graph.commands, c)
		case c.Kind == gpu.RecordEvent:
			event.graph = stream.graph
		case event.graph == nil:
			return errors.New("a captured stream waits for an event from outside its capture")
		}
	}
	return d.err
}

// queue adds a command to a stream that is not being captured. The caller holds d.mu.
func (d *fakeDriver) queue(stream *fakeStream, c gpu.Command, event *fakeEvent) {
	queued := fakeCommand{Command: c}
	if c.Kind == gpu.RecordEvent {
		*event = fakeEvent{last: new(atomic.Bool)}
	}
	if event != nil {
		queued.recording = event.last
	}
	d.busy.Add(1)
	stream.commands = append(stream.commands, queued)
	if len(stream.commands) == 1 {
		go d.drain(stream, queued)
	}
}

// drain runs a stream's commands, of which c is the first, until the stream is empty.
func (d *fakeDriver) drain(stream *fakeStream, c fakeCommand) {
	for more := true; more; {
		d.execute(&c)
		d.mu.Lock()
		stream.commands = stream.commands[1:]
		more = len(stream.commands) > 0
		if more {
			c = stream.commands[0]
		}
		d.mu.Unlock()
		d.busy.Add(-1)
	}
}

func (d *fakeDriver) execute(c *fakeCommand) {
	switch {
	case c.Kind == gpu.LaunchKernel:
		d.launch(&c.Command)
	case d.broken() != nil:
	case c.Kind == gpu.WriteValue:
		d.word(c.Dst).Store(c.Value)
	case c.Kind == gpu.WaitValue:
		d.spin(func() bool { return d.word(c.Src).Load() >= c.Value })
	case c.Kind == gpu.WaitWideValue:
		d.spin(func() bool { return d.wideWord(c.Src) >= uint64(c.Value) })
	case c.Kind == gpu.Memcpy:
		copy(at[byte](d, c.Dst, c.Size), at[byte](d, c.Src, c.Size))
	case c.Kind == gpu.RecordEvent:
		c.recording.Store(true)
	case c.recording != nil:
		d.spin(c.recording.Load)
	}
}

// capture implements capturer.
func (d *fakeDriver) capture(s gpu.Stream, record func()) (graph, error) {
	d.mu.Lock()
	d.lastID++
	g := &fakeGraph{id: gpu.Capture(d.lastID)}
	d.streams[s].graph = g
	d.mu.Unlock()
	record()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, stream := range d.streams {
		if stream.graph == g {
			stream.graph = nil
		}
	}
	launch := func(s gpu.Stream) error { return d.Submit(s, g.commands) }
	destroy := func() error {
		go func() { // as in CUDA, the destructors run on another thread once the graph has stopped running
			for d.busy.Load() > 0 {
				time.Sleep(100 * time.Microsecond)
			}
			for _, destroyed := range g.destructors {
				destroyed()
			}
		}()
		return nil
	}
	return graph{launch, destroy}, nil
}
