package gpu

import (
	"errors"
	"slices"
	"sync/atomic"
)

// Worker runs tasks on a stream at the host's bidding, although its launches were queued before any task was known.
//
// The host writes a job to pinned memory, and raises a word called the gate to the job's number. The stream waits for
// the gate before each launch, and each launch runs one job. The last launch stays for all the jobs that follow, so a
// worker takes any number of jobs with a fixed number of commands. After it the stream waits until the host releases it.
//
// A kernel that stays keeps the GPU from other processes, so a process that shares its GPU queues a launch for each job
// that it expects. A process that has its GPU to itself queues one.
//
// One goroutine makes a worker and submits it. From then on one goroutine at a time may use it, and none of its
// methods calls the driver, unless the worker is host-driven.
type Worker struct {
	list     *CommandList
	config   WorkerConfig
	launch   Launch
	arrived  *atomic.Uint32 // set by the stream
	stages   []stage
	job      []uint64 // in pinned memory
	mappings []*Mapping

	stage            int    // the index of the stage that takes the next job
	posted           uint32 // the jobs that this stage has been given
	finished         bool   // nothing more will be added
	queue            []entry
	words            []uint64 // the tasks of the entries in queue
	added, sent, ran Ticket   // the last entry that has been added, that has been put in a job, and that is known to be done
}

// WorkerConfig describes a worker.
type WorkerConfig struct {
	Stream Stream
	Slot   Slot // the worker takes it over, even if it cannot be made
	// Stages lists the kernels in the order in which they are needed. Each of them can copy, and does one sort of reduction at most.
	Stages    []Stage
	Blocks    int // the thread blocks of each launch
	TaskWords int // the length of the longest task
	Reads     int // the calls of ReadFirst that there will be

	// AbortFlag is as in Launch, and Running is the bytes that follow it, as the host sees them.
	AbortFlag Pointer
	Running   *RunningBytes

	// HostDriven says that the worker queues nothing in advance, and launches a kernel when it has a job.
	// It never makes its stream wait, so it can use the device's shared stream.
	HostDriven bool
}

// Stage is some launches of one task kernel.
type Stage struct {
	Kernel   Kernel
	Launches int
}

// stage holds the pinned words of a Stage.
type stage struct {
	done *atomic.Uint32 // the number of the last job that has been run
	// The gate is one word of 64 bits to the stream. A graph resets its lower half in each replay,
	// so the upper half is what releases a stream for good.
	gate, gateForGood *atomic.Uint32
	doneAt, gateAt    Pointer
}

// These values of a gate lie above the number of any job. The first is STOPPED in cuda/kernels/worker.cuh.
const (
	stopped  = 1 << 29 // the stage's kernels end without another job
	released = 1 << 30 // the stream also goes on
)

// Ticket stands for a task, or for the raising of some flags, and all that was added before.
type Ticket int

// entry is a task or some flags that are not yet in a job.
type entry struct {
	words     int
	kernel    Kernel
	withinGPU bool
	flags     []Pointer
	value     uint64
}

// usualJobWords is the room for a job, unless one task needs more. It makes the worker's page 4 KiB.
const usualJobWords = 448

// NewWorker returns a worker that has yet to be submitted, unless it is host-driven. Its last user calls Retire.
func (d *Device) NewWorker(config WorkerConfig) (*Worker, error) {
	const lineWords = cacheLine / 8 // what the GPU writes and what it polls lie on different lines
	stageWords := (len(config.Stages) + lineWords) &^ (lineWords - 1)
	jobWords := max(usualJobWords, JobHeaderWords+config.TaskWords)
	list, err := d.NewCommandList(config.Stream, config.Slot, 2*stageWords+jobWords+config.Reads)
	if err != nil {
		return nil, err
	}
	cache, err := list.jobCache(jobWords)
	if err != nil {
		list.Retire()
		return nil, err
	}
	w := &Worker{list: list, config: config, stages: make([]stage, max(len(config.Stages), 1))}
	doneAt, done := list.newWords(stageWords)
	gateAt, gates := list.newWords(stageWords)
	for i := range w.stages {
		w.stages[i] = stage{&done[2*i+1], &gates[2*i], &gates[2*i+1], doneAt + Pointer(8*i+4), gateAt + Pointer(8*i)}
	}
	w.arrived = &done[0]
	w.launch = Launch{AbortFlag: config.AbortFlag, Slot: config.Slot, Args: [5]uint64{uint64(cache)}}
	w.launch.Job, w.job = list.NewJob(jobWords)
	return w, nil
}

// ReadFirst has up to 8 bytes of device memory copied to the host before the stream arrives, and returns where they will be.
func (w *Worker) ReadFirst(src Pointer, size int) *uint64 {
	at, words := w.list.NewJob(1)
	w.list.Copy(at, src, size)
	return &words[0]
}

// Placement says how a worker's commands lie in their stream.
type Placement struct {
	Sequence *Sequence
	InOrder  bool // the commands take the next place in the sequence
	Capture  Capture
	// Announce, if it is not 0, is the address at which the stream stores AnnounceAs when it arrives. Arrived then tells nothing.
	Announce   Pointer
	AnnounceAs uint32
}

// Submit queues the worker's commands. It blocks while the stream is full.
func (w *Worker) Submit(p Placement) error {
	l := w.list
	if p.InOrder {
		l.commands = slices.Insert(l.commands, 0, p.Sequence.begin(p.Capture))
	}
	for i := 0; i < len(w.stages) && p.Capture != 0; i++ {
		l.commands = append(l.commands, Command{Kind: WriteValue, Dst: w.stages[i].gateAt})
	}
	arrival := Command{Kind: WriteValue, Dst: w.stages[0].doneAt - 4, Value: 1}
	if p.Announce != 0 {
		arrival.Dst, arrival.Value = p.Announce, p.AnnounceAs
	}
	l.commands = append(l.commands, arrival)
	for i, s := range w.config.Stages {
		for number := 1; number <= s.Launches; number++ {
			wait := Command{Kind: WaitWideValue, Src: w.stages[i].gateAt, Value: uint32(number)}
			l.commands = append(l.commands, wait, w.launchOf(i, uint32(number), number == s.Launches))
		}
	}
	l.commands = append(l.commands, Command{Kind: WaitWideValue, Src: w.stages[len(w.stages)-1].gateAt, Value: released})
	if p.Capture == 0 {
		l.Record() // so that Retire knows when the stream has left the page
	}
	if p.InOrder {
		l.commands = p.Sequence.end(l.commands, p.Capture)
	} else if p.Capture != 0 {
		l.commands = append(l.commands, p.Sequence.aside())
	}
	return l.Submit()
}

func (w *Worker) launchOf(stage int, number uint32, stays bool) Command {
	launch := w.launch
	launch.Event, launch.EventValue = w.stages[stage].doneAt, number
	launch.Args[1] = uint64(w.stages[stage].gateAt)
	if stays {
		launch.Args[2] = 1
	}
	return Command{Kind: LaunchKernel, Kernel: w.config.Stages[stage].Kernel, Size: w.config.Blocks, Launch: launch}
}

// Launches returns how many kernels Submit queues.
func (w *Worker) Launches() (n int) {
	for _, s := range w.config.Stages {
		n += s.Launches
	}
	return n
}

// Arrived reports whether the stream has reached the worker.
func (w *Worker) Arrived() bool { return w.config.HostDriven || w.arrived.Load() != 0 }

// Restart readies a captured worker for a replay, at which its stream has arrived.
func (w *Worker) Restart() {
	w.arrived.Store(0)
	for _, s := range w.stages {
		s.done.Store(0)
	}
	w.stage, w.posted, w.finished = 0, 0, false
}

// Add queues a task. Tasks may run at the same time unless Done has been reported for one before the other is added.
func (w *Worker) Add(t *Task) Ticket {
	e := entry{kernel: t.kernel(), words: -len(w.words), withinGPU: t.WithinGPU}
	w.words = t.appendTo(w.words)
	e.words += len(w.words)
	return w.add(e)
}

// AddFlags has a value stored in some flags once all the tasks so far are done.
func (w *Worker) AddFlags(flags []Pointer, value uint64) Ticket {
	return w.add(entry{kernel: Kernel{Family: CopyFamily}, flags: flags, value: value})
}

// AddRelease has the kernel do what Release does, once all the tasks so far are done. That saves the stream a round trip to the host.
// The worker must have one stage and not be captured, and only this GPU may read what those tasks write.
func (w *Worker) AddRelease() Ticket {
	return w.add(entry{kernel: Kernel{Family: CopyFamily}, withinGPU: true, flags: []Pointer{w.stages[0].gateAt}, value: released})
}

func (w *Worker) add(e entry) Ticket {
	w.queue = append(w.queue, e)
	w.added++
	return w.added
}

// Finish says that nothing more will be added. A kernel can then end with the last job, and not wait to hear that.
func (w *Worker) Finish() { w.finished = true }

// Adopt takes over a reference to a mapping that tasks will use. Stop and Release drop it.
func (w *Worker) Adopt(m *Mapping) { w.mappings = append(w.mappings, m) }

// Done posts the next job if the GPU is ready for it, and reports whether a ticket's work has been done.
func (w *Worker) Done(t Ticket) (bool, error) {
	if w.ran == w.added || !w.idle() {
		return w.ran >= t, nil
	}
	w.ran = w.sent
	if len(w.queue) == 0 {
		return true, nil
	}
	return w.ran >= t, w.post()
}

func (w *Worker) idle() bool { return w.stages[w.stage].done.Load() == w.posted }

// suits reports whether the current stage's kernel can run an entry.
func (w *Worker) suits(e *entry) bool {
	return w.stage < len(w.config.Stages) && (e.kernel.Family == CopyFamily || e.kernel == w.config.Stages[w.stage].Kernel)
}

// post makes a job of as many entries as fit, and lets the GPU run it.
func (w *Worker) post() error {
	for !w.suits(&w.queue[0]) {
		if w.stage+1 >= len(w.config.Stages) {
			return errors.New("no kernel was queued for a task")
		}
		w.stages[w.stage].gate.Store(stopped)
		w.stage, w.posted = w.stage+1, 0
	}
	var last entry
	entries, words, traits := 0, 0, uint64(withinGPU)
	for _, e := range w.queue {
		if !w.suits(&e) || last.flags != nil || JobHeaderWords+words+e.words+len(e.flags) > len(w.job) {
			break
		}
		last, entries, words = e, entries+1, words+e.words
		if !e.withinGPU {
			traits = 0
		}
	}
	if entries == 0 {
		return errors.New("a task is longer than its worker expects")
	}
	finishJob(append(w.job[:JobHeaderWords], w.words[:words]...), last.flags, last.value)
	if w.finished && entries == len(w.queue) {
		traits |= lastJob
	}
	w.job[1] |= traits
	w.queue, w.words = slices.Delete(w.queue, 0, entries), slices.Delete(w.words, 0, words)
	w.sent += Ticket(entries)
	if w.config.AbortFlag != 0 {
		w.config.Running.set(w.config.Slot)
	}
	w.posted++
	w.stages[w.stage].gate.Store(w.posted)
	if !w.config.HostDriven {
		return nil
	}
	l := w.list
	l.commands = append(l.commands, w.launchOf(w.stage, w.posted, false))
	return l.Submit()
}

// Stop ends the worker's kernels once they have run the job that they have, and leaves its stream waiting.
// A host-driven worker waits for that job, unless the GPU breaks.
func (w *Worker) Stop() {
	if w.config.HostDriven && !w.list.submitFailed() {
		_ = w.list.device.wait(w.idle) // a broken GPU writes nothing more, so the buffers are free either way
	}
	w.raiseAll(stopped)
}

// Release lets the stream go on. The worker's tasks must all be done, or it must have been stopped.
func (w *Worker) Release() { w.raiseAll(released) }

func (w *Worker) raiseAll(value uint32) {
	for _, s := range w.stages { // the stream waits for the last gate, and a replay may reset them all once that is up
		s.gate.Store(value)
	}
	for _, m := range w.mappings { // an unmap waits for any kernel that is still running
		m.Release()
	}
	w.mappings = w.mappings[:0]
}

// ReleaseForGood lets this replay of a captured worker and all later ones through, without any job. Any goroutine may call it.
func (w *Worker) ReleaseForGood() {
	for _, s := range w.stages {
		s.gateForGood.Store(1)
	}
}

// Retire gives back the worker's slot and memory once its stream has finished with them. It does not wait.
func (w *Worker) Retire() { w.list.Retire() }
