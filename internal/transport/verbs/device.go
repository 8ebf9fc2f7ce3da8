package verbs

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// device is an open adapter.
type device struct {
	// These do not change once openDevice has returned.
	*Library
	system              *System
	name                string
	context, domain     uintptr
	operations          *Operations
	getEvent, ackEvents uintptr // of completion channels, looked up once because the data path calls them
	reads               int     // that a queue pair may have in flight
	events              *os.File
	eventsEnded         chan struct{}

	refs   atomic.Int32 // one for the system until it retires the device, and one for each rail and each pin
	inline atomic.Int32 // the most inline data that is worth asking for

	mu       sync.Mutex // guards the rest
	failure  error      // why the device has been retired
	rails    map[*rail]bool
	pins     map[pinKey]*pin
	gpuTests map[*memory.GPU]attempt // the latest test of GPUDirect with each GPU
}

func openDevice(system *System, lib *Library, name string, handle uintptr) (*device, error) {
	d := &device{
		Library: lib, system: system, name: name,
		rails: make(map[*rail]bool), pins: make(map[pinKey]*pin), gpuTests: make(map[*memory.GPU]attempt),
	}
	d.refs.Store(1)
	d.inline.Store(int32(inlineSizes[0]))
	if err := d.setUp(handle); err != nil {
		d.release()
		return nil, err
	}
	return d, nil
}

func (d *device) setUp(handle uintptr) (err error) {
	var getErr, ackErr error
	d.getEvent, getErr = d.Symbol("ibv_get_cq_event")
	d.ackEvents, ackErr = d.Symbol("ibv_ack_cq_events")
	if err = cmp.Or(getErr, ackErr); err != nil {
		return err
	}
	if d.context, err = d.create("ibv_open_device", handle); err != nil {
		return err
	}
	d.operations = operationsOf(d.Library, at[cContext](d.context))
	if !d.operations.Complete() {
		return errors.New("its provider cannot post and poll")
	}
	var limits cDeviceAttr
	if err = d.do("ibv_query_device", d.context, uintptr(unsafe.Pointer(&limits))); err != nil {
		return err
	}
	d.reads = int(min(max(min(limits.reads, limits.peerReads), 1), batch))
	if d.domain, err = d.create("ibv_alloc_pd", d.context); err != nil {
		return err
	}
	return d.startEvents()
}

// release drops a reference, and closes the device after the last. The kernel waits for that before it resets some adapters.
func (d *device) release() {
	if d.refs.Add(-1) > 0 {
		return
	}
	d.stopEvents()
	d.destroy("ibv_dealloc_pd", d.domain)
	d.destroy("ibv_close_device", d.context)
}

// attach has the device's events fail a rail, until detach.
func (d *device) attach(r *rail) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rails[r] = true
	return d.failure
}

func (d *device) detach(r *rail) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.rails, r)
}

// failRails fails the rails that an event has struck.
func (d *device) failRails(why error, struck func(*rail) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for r := range d.rails {
		if struck(r) && r.failure.CompareAndSwap(nil, &why) && r.wake != nil {
			r.wake()
		}
	}
}

// fail fails all of the device's rails for good, and gives up its memory regions.
func (d *device) fail(why error) {
	d.mu.Lock()
	d.failure = why
	pins := d.pins
	d.pins = nil
	d.mu.Unlock()
	d.failRails(why, func(*rail) bool { return true })
	for _, p := range pins {
		p.close(d)
	}
}
