package gpu

// IsPinned reports whether an address is in host memory that CUDA has pinned. Copies and kernels on a stream may then still be using it.
func (d *Device) IsPinned(at Pointer) bool { return d.driver.IsPinned(at) }

// Accepts says why a caller's stream cannot be used, if it cannot.
func (d *Device) Accepts(stream Stream) error { return d.driver.Accepts(stream) }

// Fence is a place in a caller's stream.
type Fence struct{ script *script }

// NewFence marks the place behind all that a stream has been given so far. Wait must follow.
func (d *Device) NewFence(stream Stream) (Fence, error) {
	s, err := d.newScript(stream, blocksTicket, 0, 0) // it has no kernel, so any ticket will do
	if err != nil {
		return Fence{}, err
	}
	s.seal()
	if err := s.submit(len(s.commands)); err != nil {
		s.retire()
		return Fence{}, err
	}
	return Fence{s}, nil
}

// Wait returns once the stream has got to the fence, or once there is a reason to give up.
func (f Fence) Wait(reason func() error) error {
	defer f.script.retire()
	return f.script.device.waitUnless(reason, f.script.passed)
}
