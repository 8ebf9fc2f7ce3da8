package gpu

import "time"

// Queueing says how a call's operations are queued on a caller's stream.
type Queueing struct {
	Stream Stream
	// Others lists further streams. The operations run after the earlier work of those too, and before their later work.
	Others []Stream
	// Factors has an entry for each of the first operations. An entry that is not 0 is the device address
	// of the factor of a ScaledSum, which is read when the stream reaches the operation.
	Factors []Pointer
	// Reports says that the caller returns the error at once if the operations cannot be queued.
	// The program cannot miss such an error, so the streams are not held.
	Reports bool
	// Located says that the caller has had Device.Locate accept each buffer, so that need not be done again.
	Located bool
	// ReplayTimeout limits the time of each replay, if the stream is being captured. 0 is no limit.
	ReplayTimeout time.Duration
}

// SharedStream returns the device's own stream for operations whose caller names none. No command on it may wait.
func (d *Device) SharedStream() Stream { return d.sharedStream }

// Inspect returns an error if commands cannot be queued on a caller's stream, and otherwise the capture that it is in.
func (d *Device) Inspect(stream Stream) (Capture, error) { return d.driver.Inspect(stream) }

// OnGraphDestroyed has a function called once the graph that a stream is being captured into, and every executable graph
// made from it, has been destroyed and has stopped running. The function must neither block nor call the driver.
func (d *Device) OnGraphDestroyed(stream Stream, destroyed func()) error {
	return d.driver.OnGraphDestroyed(stream, destroyed)
}

// Order makes the stream then wait for all that has been queued on first so far.
func (d *Device) Order(first, then Stream) error { return d.driver.Order(first, then) }

// Fence is a position in a caller's stream for which the host can wait, as for a CUDA event.
type Fence struct{ list *CommandList }

// NewFence returns the position behind all that has been queued on a stream so far. The caller must call Wait.
func (d *Device) NewFence(stream Stream) (Fence, error) {
	l, err := d.NewCommandList(stream, copyStreamSlot, 0) // the list has no kernel, so any slot will do
	if err != nil {
		return Fence{}, err
	}
	l.Record()
	if err := l.Submit(); err != nil {
		l.Retire()
		return Fence{}, err
	}
	return Fence{l}, nil
}

// Wait returns once the stream has reached the fence, the GPU has broken, or stop has returned an error.
func (f Fence) Wait(stop func() error) error {
	defer f.list.Retire()
	return f.list.device.WaitUnless(stop, f.list.drained)
}
