package gpu

import (
	"cmp"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Device is one GPU. All of a process's communicators and transfer agents share it. It lasts until the program resets the GPU.
type Device struct {
	// These fields are constant once Open has returned.
	driver Driver
	self   Identity
	number uint8 // identifies the device in a memory.View
	// No command on these two streams ever waits, so all users can share them.
	// Copies have their own, so that a large transfer does not delay a collective.
	sharedStream, copyStream Stream
	sample                   Pointer             // the job caches of the slots follow it
	exportSample             func() (Ref, error) // asks the driver only once
	forAdapters              func() *memory.GPU  // likewise
	latchWords               *Block

	broken      atomic.Pointer[error]  // written by Check
	registerErr atomic.Pointer[error]  // written by TryRegister
	onHold      atomic.Pointer[func()] // written by OnHold

	Queues Queues

	pinned, caches pool
	accessible     sync.Map // the Identity of each peer that has passed TestAccess
	exports        exportTable
	imports        importTable
	cleanup        cleanupState

	mu                sync.Mutex // guards the fields below
	freeSlots         []Slot
	freeCapturedSlots []Slot
	capturedSlots     int            // those that have ever been used
	retiring          []*CommandList // retired lists that their streams may not have finished
	usedLatches       map[*uint32]bool
	allocated         map[Pointer]bool // the live results of Alloc
	clients           map[Client]bool
}

// devices holds the open devices by number. Number 0 stands for the host, and stays nil.
var devices struct {
	sync.Mutex // held to add a device
	all        [math.MaxUint8 + 1]atomic.Pointer[Device]
}

// Open returns a new Device on a driver. It runs one kernel, to prove that the GPU works.
func Open(driver Driver) (*Device, error) {
	d := &Device{
		driver:      driver,
		self:        driver.Identity(),
		exports:     exportTable{byID: make(map[uint64]*export)},
		imports:     importTable{byOrigin: make(map[origin]*Mapping)},
		usedLatches: make(map[*uint32]bool),
		allocated:   make(map[Pointer]bool),
		clients:     make(map[Client]bool),
	}
	d.pinned = pool{alloc: d.allocPinned, scheduleTrim: d.ScheduleCleanup}
	d.caches = pool{alloc: d.allocCache, scheduleTrim: d.ScheduleCleanup}
	d.exportSample = sync.OnceValues(func() (Ref, error) { return d.exportOwn(d.sample) })
	d.forAdapters = sync.OnceValue(d.describeForAdapters)
	for slot := fixedSlots; slot < queuedSlots; slot++ {
		d.freeSlots = append(d.freeSlots, slot)
	}
	err := d.setUp()
	if err == nil {
		err = d.assignNumber()
	}
	if err != nil {
		d.tearDown()
		return nil, err
	}
	return d, nil
}

// setUp allocates what the device keeps for good, and runs an empty kernel.
func (d *Device) setUp() (err error) {
	if d.sample, err = d.driver.Alloc(KeptBytes); err != nil {
		return err
	}
	if d.latchWords, err = d.allocPinned(4 * latchCount); err != nil {
		return err
	}
	clear(d.latchWords.Bytes)
	if d.sharedStream, err = d.driver.NewStream(); err != nil {
		return err
	}
	if d.copyStream, err = d.driver.NewStream(); err != nil {
		return err
	}
	if err = d.fillSample(); err != nil {
		return err
	}
	return d.runSync(func(l *CommandList) { l.Launch(Kernel{Family: ScaleFamily}, 1, Launch{}) })
}

// tearDown frees the memory of a device that could not be opened, since the caller may try again.
func (d *Device) tearDown() {
	if d.latchWords != nil {
		d.latchWords.free()
	}
	if d.sample != 0 {
		_ = d.driver.Free(d.sample) // Open has an error to return already
	}
}

// assignNumber gives the device a number that is unused, or that belonged to a GPU which has been reset.
func (d *Device) assignNumber() error {
	devices.Lock()
	defer devices.Unlock()
	for number := 1; number < len(devices.all); number++ {
		if before := devices.all[number].Load(); before == nil || errors.Is(before.Err(), ErrReset) {
			d.number = uint8(number)
			devices.all[number].Store(d)
			return nil
		}
	}
	return errors.New("this process has opened too many GPUs")
}

func openDevices() (all []*Device) {
	for i := range devices.all {
		if d := devices.all[i].Load(); d != nil {
			all = append(all, d)
		}
	}
	return all
}

// Identity returns the identity of the GPU and of this process.
func (d *Device) Identity() Identity { return d.self }

// Err returns the error that is known to have broken the GPU, or nil. It does not call the driver.
func (d *Device) Err() error {
	if err := d.broken.Load(); err != nil {
		return *err
	}
	return nil
}

// Check asks the driver whether the GPU has broken, and then returns Err. It may block in the driver.
func (d *Device) Check() error {
	if err := d.driver.Check(d.copyStream); errors.Is(err, ErrReset) {
		d.broken.Store(&err)
	} else if err != nil {
		d.broken.CompareAndSwap(nil, &err)
	}
	return d.Err()
}

// HasBeenReset reports whether the program has reset the GPU, which destroys all that the Device had there.
func (d *Device) HasBeenReset() bool { return errors.Is(d.Check(), ErrReset) }

// A GPU wakes nobody, so a waiter polls. It yields its core for yieldFor, which covers most copies and kernels,
// and then sleeps for pollInterval between polls.
const (
	yieldFor     = 2 * time.Millisecond
	pollInterval = 100 * time.Microsecond
)

// wait polls until done reports true or the GPU has broken. It is for work that the GPU finishes without any peer.
func (d *Device) wait(done func() bool) error {
	began := time.Now()
	for !done() {
		if time.Since(began) < yieldFor {
			sys.Yield()
			continue
		}
		time.Sleep(pollInterval)
		if d.Check() != nil {
			return d.Err()
		}
	}
	return nil
}

// WaitUnless polls until done reports true, or the GPU breaks. It gives up when stop returns an error, and returns that error.
func (d *Device) WaitUnless(stop func() error, done func() bool) error {
	var stopped error
	broken := d.wait(func() bool {
		stopped = stop()
		return stopped != nil || done()
	})
	return cmp.Or(broken, stopped)
}

// AwaitEvent is WaitUnless for the latest recording of one of the program's events.
func (d *Device) AwaitEvent(event Event, stop func() error) error {
	if err := d.WaitUnless(stop, func() bool { return d.driver.Reached(event) }); err != nil {
		return err
	}
	return d.Check() // an event also counts as reached if the GPU has broken
}
