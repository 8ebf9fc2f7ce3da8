package gpu

import "context"

// Spares lists the sizes of bounce buffers.
type Spares []int

// Bytes returns the device memory that they take.
func (s Spares) Bytes() (bytes int) {
	for _, size := range s {
		bytes += max(size, ownPage)
	}
	return bytes
}

// Usage returns the bytes of device memory that Suspend could free, and those that the device keeps for good.
func (d *Device) Usage() (spare, kept int) { return int(d.spareBytes.Load()), tickets * relaySize }

// Suspend unmaps the peers' memory and frees all that is idle, once no stream waits for a peer, or gives up for a reason.
// It returns the bounce buffers that there were.
func (d *Device) Suspend(ctx context.Context, reason func() error) (Spares, error) {
	if err := d.waitUnless(reason, func() bool { return d.waiting.Load() == 0 && !d.reclaim() }); err != nil {
		return nil, err
	}
	for _, m := range d.currentMembers() {
		m.forgetPeers()
	}
	spares := d.spare.idleSizes()
	return spares, d.flush(ctx)
}

// Resume allocates bounce buffers again, so that a shortage shows now and not in an operation.
func (d *Device) Resume(spares Spares) error {
	var blocks []*Block
	defer func() {
		for _, b := range blocks {
			d.spare.put(b)
		}
	}()
	for _, size := range spares {
		b, err := d.spare.get(size)
		if err != nil {
			return err
		}
		blocks = append(blocks, b)
	}
	return nil
}
