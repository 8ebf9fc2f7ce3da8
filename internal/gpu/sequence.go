package gpu

// Sequence makes groups of commands run one after the other, in the order in which they were queued, whatever
// streams they are on. A captured group takes its place when its graph is launched. One goroutine at a time may use it.
type Sequence struct {
	device *Device
	last   Event // recorded behind each group, by a node of its own in a graph
	// Within a capture the groups are ordered by edges, which this event gives the graph.
	lastCaptured Event
	lastAside    Event   // recorded by a node behind each captured group that takes no place in the order
	capture      Capture // the one that lastCaptured was recorded in
	commands     []Command
}

// NewSequence returns an empty sequence.
func (d *Device) NewSequence() (s *Sequence, err error) {
	s = &Sequence{device: d}
	for _, event := range s.events() {
		if *event, err = d.driver.NewEvent(); err != nil {
			s.Destroy()
			return nil, err
		}
	}
	return s, nil
}

func (s *Sequence) events() []*Event { return []*Event{&s.last, &s.lastCaptured, &s.lastAside} }

// Destroy frees the sequence. No graph that it has been captured in may be left.
func (s *Sequence) Destroy() {
	for _, event := range s.events() {
		if *event != 0 {
			s.device.driver.DestroyEvent(*event)
		}
	}
}

// Ended reports whether the last group that has been queued or launched has run. Any goroutine may call it. It may block in the driver.
func (s *Sequence) Ended() bool { return s.device.driver.Reached(s.last) }

// AllEnded is Ended, and also asks about the last group that lies aside.
func (s *Sequence) AllEnded() bool { return s.Ended() && s.device.driver.Reached(s.lastAside) }

// aside returns the command that must come after a captured group that takes no place in the order.
func (s *Sequence) aside() Command {
	return Command{Kind: RecordEvent, Event: s.lastAside, External: true}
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
