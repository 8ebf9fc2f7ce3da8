package gpu

import (
	"slices"
	"sync/atomic"
)

// script is some commands for one stream, and the pinned words through which the stream and the host signal to each other.
type script struct {
	device    *Device
	stream    Stream
	commands  []Command
	submitted int

	// Word 0 is the last mark that the stream has passed. The host raises the others, which are its signals.
	page    *Block
	words   []uint32
	signals int
	marks   uint32
	last    atomic.Uint32 // the last mark that has been submitted
	jobsAt  int           // in the page: where the next job goes

	ticket   uint32
	pinned   []*Block
	spare    []*Block
	mappings []*Mapping
}

// signal is a word that the host raises, and the stream waits for.
type signal int

// released is past any value that a stream waits for.
const released = 1 << 30

// A ticket tells a kernel from all that could run beside it. Those on one of the device's own streams cannot, and so share one.
const (
	collectivesTicket = iota
	blocksTicket
	ownTickets
)

// newScript returns one with room for that many signals, and that many words of jobs. It owns the ticket from here on.
func (d *Device) newScript(stream Stream, ticket uint32, signals, jobWords int) (*script, error) {
	const line = 128 // the GPU writes the first, and polls the second
	s := &script{device: d, stream: stream, ticket: ticket, jobsAt: (line + 4*signals + line - 1) &^ (line - 1), signals: line / 4}
	d.reclaim()
	d.scripts.Add(1)
	var err error
	if s.page, err = d.pinned.get(s.jobsAt + 8*jobWords); err != nil {
		s.recycle()
		return nil, err
	}
	s.pinned, s.words = append(s.pinned, s.page), wordsOf[uint32](s.page.Bytes[:s.jobsAt])
	clear(s.words)
	return s, nil
}

// takeTicket is for a caller's stream. It waits, as a full stream would, until one is free or there is a reason not to.
func (d *Device) takeTicket(reason func() error) (ticket uint32, err error) {
	err = d.waitUnless(reason, func() bool {
		d.reclaim()
		d.mu.Lock()
		defer d.mu.Unlock()
		n := len(d.tickets)
		if n > 0 {
			ticket, d.tickets = d.tickets[n-1], d.tickets[:n-1]
		}
		return n > 0
	})
	return ticket, err
}

func (s *script) newSignal() signal {
	s.signals++
	return signal(s.signals - 1)
}

func (s *script) raise(which signal, to int) { atomic.StoreUint32(&s.words[which], uint32(to)) }

// release lets the stream through all its waits.
func (s *script) release(from signal) {
	for which := from; int(which) < s.signals; which++ {
		s.raise(which, released)
	}
}

func (s *script) await(which signal, value int) {
	s.commands = append(s.commands, Command{Verb: Await, Src: s.page.At + Pointer(4*which), Value: uint32(value)})
}

// mark returns what reached reports true for, once the stream has got this far.
func (s *script) mark() uint32 {
	if n := len(s.commands); n > 0 && (s.commands[n-1].Verb == Mark || s.commands[n-1].Verb == Run) {
		return s.marks
	}
	s.marks++
	s.commands = append(s.commands, Command{Verb: Mark, Dst: s.page.At, Value: s.marks})
	return s.marks
}

func (s *script) reached(mark uint32) bool { return atomic.LoadUint32(&s.words[0]) >= mark }

// passed reports whether the stream is past all that has been submitted.
func (s *script) passed() bool { return s.reached(s.last.Load()) }

func (s *script) copy(dst, src Pointer, size int) {
	if n := len(s.commands); n > 0 {
		if last := &s.commands[n-1]; last.Verb == Copy && last.Dst+Pointer(last.Size) == dst && last.Src+Pointer(last.Size) == src {
			last.Size += size
			return
		}
	}
	if size > 0 {
		s.commands = append(s.commands, Command{Verb: Copy, Dst: dst, Src: src, Size: size})
	}
}

// run adds a kernel, and returns the mark that it sets when it ends.
func (s *script) run(kernel Kernel, blocks int, launch Launch) uint32 {
	s.marks++
	launch.Ticket, launch.Mark, launch.Value = s.ticket, s.page.At, s.marks
	s.commands = append(s.commands, Command{Verb: Run, Kernel: kernel, Size: blocks, Launch: launch, Value: s.marks})
	return s.marks
}

// newJob returns room for a job, which is empty until the host writes it.
func (s *script) newJob(words int) (at Pointer, room []uint64) {
	at, room = s.page.At+Pointer(s.jobsAt), wordsOf[uint64](s.page.Bytes[s.jobsAt:][:8*words])
	s.jobsAt += 8 * words
	clear(room[:jobHead])
	return at, room
}

// relaySize is the device memory that each ticket has, for a kernel to share its job among its blocks.
const relaySize = 4 << 10

// newLaunch returns the argument of a kernel that reads a job, and the room for that.
func (s *script) newLaunch(gate Pointer, words int) (launch Launch, room []uint64, err error) {
	launch = Launch{Gate: gate, Words: uint32(words)}
	launch.Job, room = s.newJob(words)
	launch.Args[0] = uint64(s.device.relays) + uint64(s.ticket)*relaySize
	if 8*words > relaySize {
		larger, err := s.borrow(&s.device.spare, 8*words)
		if err != nil {
			return launch, nil, err
		}
		launch.Args[0] = uint64(larger.At)
	}
	return launch, room, nil
}

// seal ends the script with a mark.
func (s *script) seal() { s.mark() }

// submit queues the commands before a place.
func (s *script) submit(upTo int) error {
	due := s.commands[s.submitted:upTo]
	s.submitted = upTo
	for _, c := range slices.Backward(due) {
		if c.Verb == Mark || c.Verb == Run {
			s.last.Store(c.Value)
			break
		}
	}
	err := s.device.driver.Submit(s.stream, due)
	if err != nil {
		s.last.Store(released) // so that its memory is never used again
	}
	return err
}

// pump is the other way to run a script: the host does the waiting, and the stream gets only what it can do at
// once. So a rank that has no work for its GPU never calls the driver, and a shared stream is never held up.
func (s *script) pump() error {
	for s.submitted < len(s.commands) {
		switch c := &s.commands[s.submitted]; {
		case c.Verb == Await && atomic.LoadUint32(&s.words[(c.Src-s.page.At)/4]) < c.Value:
			return nil
		case c.Verb == Await:
			s.submitted++
		case c.Verb == Mark && s.passed():
			atomic.StoreUint32(&s.words[0], c.Value)
			s.submitted++
		default:
			run := slices.IndexFunc(s.commands[s.submitted:], func(c Command) bool { return c.Verb == Await })
			if run < 0 {
				run = len(s.commands) - s.submitted
			}
			if err := s.submit(s.submitted + run); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *script) borrow(from *pool, size int) (*Block, error) {
	b, err := from.get(size)
	if err == nil && from == &s.device.pinned {
		s.pinned = append(s.pinned, b)
	} else if err == nil {
		s.spare = append(s.spare, b)
	}
	return b, err
}

// retire gives back all that the script holds, once its stream is past it.
func (s *script) retire() {
	if s.passed() {
		s.recycle()
		return
	}
	d := s.device
	if s.last.Load() == released { // nothing tells when its stream is past it, so it keeps what it has
		d.scripts.Add(-1)
		return
	}
	d.mu.Lock()
	d.retiring = append(d.retiring, s)
	d.mu.Unlock()
	d.tend()
}

func (s *script) recycle() {
	d := s.device
	defer d.scripts.Add(-1)
	for _, b := range s.pinned {
		d.pinned.put(b)
	}
	for _, b := range s.spare {
		d.spare.put(b)
	}
	for _, m := range s.mappings {
		m.Release()
	}
	if s.ticket >= ownTickets {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.tickets = append(d.tickets, s.ticket)
	}
}

// reclaim recycles the scripts that their streams have passed, and reports whether others are left.
func (d *Device) reclaim() (more bool) {
	var passed []*script
	d.mu.Lock()
	d.retiring = slices.DeleteFunc(d.retiring, func(s *script) bool {
		if !s.passed() {
			return false
		}
		passed = append(passed, s)
		return true
	})
	more = len(d.retiring) > 0
	d.mu.Unlock()
	for _, s := range passed {
		s.recycle()
	}
	return more
}
