package gpu

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// runSync runs the commands that record adds on the copy stream, and waits for them.
func (d *Device) runSync(record func(*CommandList)) error {
	l, err := d.NewCommandList(d.copyStream, copyStreamSlot, 0)
	if err != nil {
		return err
	}
	defer l.Retire()
	record(l)
	l.Record()
	if err := l.Submit(); err != nil {
		return err
	}
	return l.Synchronize()
}

func (d *Device) copySync(dst, src Pointer, size int) error {
	return d.runSync(func(l *CommandList) { l.Copy(dst, src, size) })
}

// Copy copies between two views of the same size, and waits for the copy. One view may be on the host.
func (d *Device) Copy(dst, src memory.View) error {
	if dst.Device != 0 && src.Device != 0 {
		return d.copySync(AddressOf(dst), AddressOf(src), src.Size())
	}
	// The data goes through pinned memory, because the driver would keep the address of Go's memory past the call.
	const chunk = 8 << 20
	pinned, err := d.pinned.get(min(src.Size(), chunk))
	if err != nil {
		return err
	}
	defer d.pinned.put(pinned)
	for done := 0; done < src.Size(); done += chunk {
		size := min(src.Size()-done, chunk)
		if src.Device == 0 {
			copy(pinned.Bytes[:size], src.Bytes()[done:])
			if err := d.copySync(AddressOf(dst)+Pointer(done), pinned.At, size); err != nil {
				return err
			}
		} else {
			if err := d.copySync(pinned.At, AddressOf(src)+Pointer(done), size); err != nil {
				return err
			}
			copy(dst.Bytes()[done:], pinned.Bytes[:size])
		}
	}
	return nil
}

// Scale multiplies the floats of src by a factor, stores them in the type of dst, and waits for the kernel.
func (d *Device) Scale(dst, src memory.View, factor float64) error {
	types := uint64(dst.Type)<<8 | uint64(src.Type)
	args := [...]uint64{uint64(AddressOf(dst)), uint64(AddressOf(src)), uint64(src.Length), math.Float64bits(factor), types}
	return d.runSync(func(l *CommandList) {
		l.Launch(Kernel{Family: ScaleFamily}, d.GridSize(src.Length, Threads), Launch{Args: args})
	})
}
