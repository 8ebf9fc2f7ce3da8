package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Device is one GPU, as all of a process's communicators and agents share it. It lasts until the program resets the GPU.
type Device struct {
	driver Driver
	self   Identity
	number uint8 // in views of its memory
	// Nothing on these ever waits, so all can share them. A large transfer should not hold up a collective.
	forCollectives, forBlocks Stream
	relays                    Pointer
	latches                   *Block
	broken                    atomic.Pointer[error]
	gateErr                   atomic.Pointer[error] // of the latest attempt to register a gate

	pinned, spare pool
	spareBytes    atomic.Int64
	exports
	imports
	janitor

	mu        sync.Mutex
	tickets   []uint32  // that are free
	retiring  []*script // whose stream may not have passed them
	latched   map[*uint32]bool
	allocated map[Pointer]bool
	members   map[*Member]bool
}

var devices struct {
	sync.Mutex // held to add one
	all        [math.MaxUint8 + 1]atomic.Pointer[Device]
}

// Open returns a new Device on a driver, once a kernel has run there.
func Open(driver Driver) (*Device, error) {
	d := &Device{driver: driver, self: driver.Identity(), latched: make(map[*uint32]bool), allocated: make(map[Pointer]bool), members: make(map[*Member]bool)}
	d.exported, d.mapped = make(map[uint64]*export), make(map[origin]*Mapping)
	d.pinned.make, d.spare.make = d.pin, d.allocSpare
	d.pinned.tend, d.spare.tend = d.tend, d.tend
	for ticket := uint32(ownTickets); ticket < tickets; ticket++ {
		d.tickets = append(d.tickets, ticket)
	}
	err := d.equip()
	if err == nil {
		err = d.enrol()
	}
	if err != nil {
		d.unequip()
		return nil, err
	}
	return d, nil
}

func (d *Device) equip() (err error) {
	if d.relays, err = d.driver.Alloc(tickets * relaySize); err != nil {
		return err
	}
	if d.latches, err = d.pin(4 * latchCount); err != nil {
		return err
	}
	clear(d.latches.Bytes)
	if d.forCollectives, err = d.driver.NewStream(); err != nil {
		return err
	}
	if d.forBlocks, err = d.driver.NewStream(); err != nil {
		return err
	}
	return d.now(func(s *script) { s.run(Kernel{Family: ScaleFamily}, 1, Launch{}) })
}

// unequip frees the memory of a device that could not be opened, since the caller may try again.
func (d *Device) unequip() {
	if d.latches != nil {
		d.latches.free()
	}
	if d.relays != 0 {
		_ = d.driver.Free(d.relays) // there is an error to return already
	}
}

// enrol gives the device a number that is free, or that was a GPU's which has been reset. 0 stands for the host.
func (d *Device) enrol() error {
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

func opened() (all []*Device) {
	for i := range devices.all {
		if d := devices.all[i].Load(); d != nil {
			all = append(all, d)
		}
	}
	return all
}

// Of returns the device that a view's memory is on, or nil for the host.
func Of(v memory.View) *Device { return devices.all[v.Device].Load() }

// AddressOf returns where a view starts.
func AddressOf(v memory.View) Pointer { return Pointer(uintptr(v.Data)) }

// View returns a view of this device's memory.
func (d *Device) View(at Pointer, length int, typ elem.Type) memory.View {
	return memory.View{Data: *(*unsafe.Pointer)(unsafe.Pointer(&at)), Length: length, Type: typ, Device: d.number}
}

// ErrInvalid marks the errors that are the caller's fault, and not the driver's.
var ErrInvalid = errors.New("bad device memory")

// Locate checks that a view, unless it is empty, lies in one live allocation on this device.
func (d *Device) Locate(v memory.View) (a Allocation, err error) {
	switch {
	case !v.Valid():
		return a, fmt.Errorf("%w: %d elements at %p", ErrInvalid, v.Length, v.Data)
	case v.Length == 0:
		return a, nil
	case Of(v) != d:
		return a, fmt.Errorf("%w: the buffer at %p is not on GPU %d", ErrInvalid, v.Data, d.self.Ordinal)
	}
	if a, err = d.driver.Locate(AddressOf(v)); err != nil {
		return a, fmt.Errorf("%w: %p: %w", ErrInvalid, v.Data, err)
	}
	if room := a.Size - int(AddressOf(v)-a.Base); v.Size() > room {
		return a, fmt.Errorf("%w: %d bytes at %p, where the allocation has only %d more", ErrInvalid, v.Size(), v.Data, room)
	}
	return a, nil
}

// Alloc returns an allocation that peers can always map.
func (d *Device) Alloc(size int) (Pointer, error) {
	at, err := d.driver.Alloc(max(size, ownPage))
	if err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.allocated[at] = true
	}
	return at, err
}

// Free undoes Alloc.
func (d *Device) Free(at Pointer) error {
	d.mu.Lock()
	known := d.allocated[at]
	delete(d.allocated, at)
	d.mu.Unlock()
	if !known {
		return fmt.Errorf("%w: Alloc did not return %#x, or it is free already", ErrInvalid, at)
	}
	return d.driver.Free(at)
}

// Copy copies between views of one size, each on the host or on this device.
func (d *Device) Copy(dst, src memory.View) error {
	if dst.Device != 0 && src.Device != 0 {
		return d.now(func(s *script) { s.copy(AddressOf(dst), AddressOf(src), src.Size()) })
	}
	// Go's memory is not pinned, and the driver would hold its address past the call.
	const chunk = 8 << 20
	stage, err := d.pinned.get(min(src.Size(), chunk))
	if err != nil {
		return err
	}
	defer d.pinned.put(stage)
	for done := 0; done < src.Size() && err == nil; done += chunk {
		size := min(src.Size()-done, chunk)
		if src.Device == 0 {
			copy(stage.Bytes[:size], src.Bytes()[done:])
			err = d.now(func(s *script) { s.copy(AddressOf(dst)+Pointer(done), stage.At, size) })
		} else if err = d.now(func(s *script) { s.copy(stage.At, AddressOf(src)+Pointer(done), size) }); err == nil {
			copy(dst.Bytes()[done:], stage.Bytes[:size])
		}
	}
	return err
}

// Scale stores the floats of src, times a factor, as those of dst.
func (d *Device) Scale(dst, src memory.View, factor float64) error {
	args := [...]uint64{uint64(AddressOf(dst)), uint64(AddressOf(src)), uint64(src.Length), math.Float64bits(factor), uint64(dst.Type)<<8 | uint64(src.Type)}
	return d.now(func(s *script) {
		s.run(Kernel{Family: ScaleFamily}, d.blocksFor(src.Length, Threads), Launch{Args: args})
	})
}

func (d *Device) blocksFor(work, perBlock int) int {
	return min(max((work+perBlock-1)/perBlock, 1), d.driver.Width())
}

// now runs some commands, and waits for them.
func (d *Device) now(write func(*script)) error {
	s, err := d.newScript(d.forBlocks, blocksTicket, 0, 0)
	if err != nil {
		return err
	}
	defer s.retire()
	write(s)
	s.seal()
	if err := s.submit(len(s.commands)); err != nil {
		return err
	}
	return d.wait(s.passed)
}

// wait returns once something that this GPU will do by itself is done, or the GPU has broken.
func (d *Device) wait(done func() bool) error {
	for began := time.Now(); !done(); {
		if time.Since(began) < 2*time.Millisecond {
			sys.Yield()
		} else if time.Sleep(100 * time.Microsecond); d.inspect() != nil {
			return d.Err()
		}
	}
	return nil
}

// waitUnless is wait for something that needs more than this GPU. It gives up when there is a reason to.
func (d *Device) waitUnless(reason func() error, done func() bool) error {
	var why error
	broken := d.wait(func() bool {
		why = reason()
		return why != nil || done()
	})
	return cmp.Or(broken, why)
}

// inspect asks the driver whether the GPU has broken. That may block, so an engine's driver asks only Err.
func (d *Device) inspect() error {
	if err := d.driver.Check(d.forBlocks); errors.Is(err, ErrReset) {
		d.broken.Store(&err)
	} else if err != nil {
		d.broken.CompareAndSwap(nil, &err)
	}
	return d.Err()
}

// HasBeenReset reports whether the program has reset the GPU, which destroys all that the Device had there.
func (d *Device) HasBeenReset() bool { return errors.Is(d.inspect(), ErrReset) }

// Err returns the error that is known to have broken the GPU.
func (d *Device) Err() error {
	if err := d.broken.Load(); err != nil {
		return *err
	}
	return nil
}

// SharedStream returns the stream on which Do and Start launch, so that a test can hold it up.
func (d *Device) SharedStream() Stream { return d.forCollectives }
