package gpu

import "context"

// BounceSizes lists the sizes of the bounce buffers that Suspend has freed.
type BounceSizes []int

// Bytes returns the device memory that the bounce buffers take.
func (s BounceSizes) Bytes() (bytes int) {
	for _, size := range s {
		bytes += max(size, devicePage)
	}
	return bytes
}

// Usage returns the bytes of device memory in bounce buffers, which Suspend can free, and those that the device keeps for good.
func (d *Device) Usage() (bounce, kept int) { return int(d.bounceBytes.Load()), Slots * jobCacheSize }

// Suspend waits until no stream waits for a peer, and then unmaps the peers' memory and frees all idle blocks.
// It gives up if stop returns an error.
func (d *Device) Suspend(ctx context.Context, stop func() error) (BounceSizes, error) {
	if err := d.waitUnless(stop, func() bool { return !d.hasPeerWait() && !d.reclaim() }); err != nil {
		return nil, err
	}
	for _, c := range d.currentClients() {
		c.ReleaseMappings()
	}
	sizes := d.bounce.idleSizes()
	return sizes, d.flush(ctx)
}

// Resume allocates bounce buffers again, so that a lack of memory shows now and not in an operation.
func (d *Device) Resume(sizes BounceSizes) error {
	var blocks []*Block
	defer func() {
		for _, b := range blocks {
			d.bounce.put(b)
		}
	}()
	for _, size := range sizes {
		b, err := d.bounce.get(size)
		if err != nil {
			return err
		}
		blocks = append(blocks, b)
	}
	return nil
}
