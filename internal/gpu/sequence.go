package gpu

// Sequence makes groups of commands run one after the other, in the order in which they were queued, whatever
// streams they are on. A captured group takes its place when its graph is launched. One goroutine at a time may use it.
type Sequence struct {
	device *Device
	last   Event // recorded behind each group, by a node of its own in a graph
	// Within a capture the groups are ordered by edges, which this event gives the graph.
	lastCaptured Event
	capture      Capture // the one that lastCaptured was recorded in
	commands     []Command
}

// NewSequence returns an empty sequence.
func (d *Device) NewSequence() (s *Sequence, err error) {
	s = &Sequence{device: d}
	if s.last, err = d.driver.NewEvent(); err != nil {
		return nil, err
	}
	if s.lastCaptured, err = d.driver.NewEvent(); err != nil {
		d.driver.DestroyEvent(s.last)
		return nil, err
	}
	return s, nil
}

// Destroy frees the sequence. No graph that it has been captured in may be left.
func (s *Sequence) Destroy() {
	s.device.driver.DestroyEvent(s.last)
	s.device.driver.DestroyEvent(s.lastCaptured)
}

// begin returns the command that must come before a group.
func (s *Sequence) begin(capture Capture) Command {
	if capture != 0 && capture == s.capture {
		return Command{Kind: WaitEvent, Event: s.lastCaptured}
	}
	return Command{Kind: WaitEvent, Event: s.last, External: capture != 0}
}

// end appends the commands that must come after a group.
func (s *Sequence) end(commands []Command, capture Capture) []Command {
	commands = append(commands, Command{Kind: RecordEvent, Event: s.last, External: capture != 0})
	if capture == 0 {
		return commands
	}
	s.capture = capture
	return append(commands, Command{Kind: RecordEvent, Event: s.lastCaptured})
}

// Launch queues a task kernel that goes in lockstep, as the next group. It blocks while the stream is full.
func (s *Sequence) Launch(stream Stream, capture Capture, kernel Kernel, blocks int, argument *Lockstep) error {
	launch := Command{Kind: LaunchKernel, Kernel: kernel, Size: blocks, Lockstep: argument}
	s.commands = s.end(append(s.commands[:0], s.begin(capture), launch), capture)
	return s.device.driver.Submit(stream, s.commands)
}
