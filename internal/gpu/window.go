package gpu

import (
	"errors"
	"sync"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// A window is device memory of tutti's own that the other ranks of a host map. The driver keeps it for as long as another
// process maps it. It does not know of users in the same process, so those are counted here.

// windows counts the references to each of this process's windows.
var windows = struct {
	sync.Mutex
	byOrigin map[origin]*ownWindow
}{byOrigin: make(map[origin]*ownWindow)}

type ownWindow struct {
	device *Device
	refs   int
}

// Window is a reference to a rank's window.
type Window struct {
	At      Pointer // in this process
	release func()
}

// Release drops the reference. No kernel of the caller's may use the window any more. It is freed or unmapped in the background.
func (w *Window) Release() { w.release() }

// NewWindow allocates a window, whose contents are not set. The Ref lets other ranks map it.
func (d *Device) NewWindow(size int) (*Window, Ref, error) {
	at, err := d.driver.Alloc(size)
	if err != nil {
		return nil, Ref{}, err
	}
	ref, err := d.exportOwn(at)
	if err != nil {
		d.Defer(func() { _ = d.driver.Free(at) })
		return nil, Ref{}, err
	}
	windows.Lock()
	windows.byOrigin[origin{d.self.Process, ref.ID}] = &ownWindow{device: d}
	windows.Unlock()
	w, err := d.MapWindow(&d.self, &ref)
	return w, ref, err
}

// MapWindow returns a reference to a rank's window. A progress thread may call it.
func (d *Device) MapWindow(owner *Identity, ref *Ref) (*Window, error) {
	mapping, err := d.Map(owner, ref)
	if err != nil {
		return nil, err
	}
	if owner.Process != d.self.Process {
		return &Window{mapping.Address(ref), mapping.Release}, nil
	}
	key, at := origin{owner.Process, ref.ID}, ref.Base
	windows.Lock()
	defer windows.Unlock()
	w := windows.byOrigin[key]
	if w == nil {
		return nil, errors.New("its rank has closed")
	}
	w.refs++
	return &Window{at, func() { dropWindow(key, at) }}, nil
}

func dropWindow(key origin, at Pointer) {
	windows.Lock()
	w := windows.byOrigin[key]
	w.refs--
	unused := w.refs == 0
	if unused {
		delete(windows.byOrigin, key)
	}
	windows.Unlock()
	if unused {
		w.device.Defer(func() { _ = w.device.driver.Free(at) }) // if that fails, the memory has gone with its context
	}
}

// NewRing returns pinned host memory that is not from the pool, and so is never used again once it has been freed.
func (d *Device) NewRing(size int) (*Block, error) { return d.allocPinned(size) }

// NewRingOnDevice returns device memory that adapters may use in place.
func (d *Device) NewRingOnDevice(size int) (*memory.Registered, error) {
	at, err := d.driver.Alloc(size)
	if err != nil {
		return nil, err
	}
	ring := d.RegisterForAdapters(at, size)
	ring.Publish()
	return ring, nil
}

// FreeRingOnDevice frees what NewRingOnDevice returned, in the background.
func (d *Device) FreeRingOnDevice(ring *memory.Registered) {
	ring.Deregister()
	d.Defer(func() { _ = d.driver.Free(PointerTo(ring.Bytes)) }) // if that fails, the memory has gone with its context
}

// FreeRing frees what NewRing returned, in the background.
func (d *Device) FreeRing(b *Block) { d.Defer(b.free) }
