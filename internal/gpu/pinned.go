package gpu

// IsPinned reports whether an address is in host memory that CUDA has pinned. Copies and kernels on a stream may then still be using it.
func (d *Device) IsPinned(at Pointer) bool { return d.driver.IsPinned(at) }

// Accepts says why a caller's stream cannot be used, if it cannot.
func (d *Device) Accepts(stream Stream) error { return d.driver.Accepts(stream) }

// Await returns once a caller's stream has done all that it has been given so far, or once there is a reason to give up.
func (d *Device) Await(stream Stream, reason func() error) error {
	s, err := d.newScript(stream, blocksTicket, 0, 0) // it has no kernel, so any ticket will do
	if err != nil {
		return err
	}
	defer s.retire()
	s.seal()
	if err := s.submit(len(s.commands)); err != nil {
		return err
	}
	broken := d.wait(func() bool {
		if s.passed() {
			return true
		}
		err = reason()
		return err != nil
	})
	if broken != nil {
		return broken
	}
	return err
}
