package gpu

import "context"

// KeptBytes is the device memory that a Device keeps for good.
const KeptBytes = sampleSize + queuedSlots*jobCacheSize

// Suspend waits until no stream waits for a peer, and calls release. It then unmaps the peers' buffers,
// and frees all idle blocks and whatever has been deferred. It gives up if stop returns an error.
func (d *Device) Suspend(ctx context.Context, stop func() error, release func()) error {
	if err := d.WaitUnless(stop, func() bool { return !d.hasPeerWait() && !d.reclaim() }); err != nil {
		return err
	}
	release()
	for _, c := range d.currentClients() {
		c.ReleaseMappings()
	}
	return d.flush(ctx)
}
