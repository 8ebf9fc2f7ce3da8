package cuda

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// system is the driver before a device has been chosen.
type system interface {
	// devices starts the driver, and counts them.
	devices() (int, error)
	current() int
	holder(gpu.Pointer) (ordinal int, onDevice bool)
	describe(ordinal int) (name string, capability int, err error)
	open(ordinal int) (loader, error)
}

// loader is a device whose kernels are yet to be loaded.
type loader interface {
	gpu.Driver
	load(family gpu.Family, ptx []byte) error
	// abandon undoes open.
	abandon()
}

type probed struct {
	facts  Facts
	device *gpu.Device // nil unless all is well
}

var probes sync.Map // by ordinal

// Probe finds out whether a GPU can be used, and returns what it saw. It leaves the caller's current
// context as it was. The answer for each ordinal is found once, and a usable GPU then keeps its primary context.
func Probe(ordinal int) Facts { return probe(ordinal).facts }

// Count returns the number of GPUs that are visible, which is 0 if the driver cannot be used.
func Count() (count int) {
	if installed != nil {
		count, _ = installed.devices()
	}
	return count
}

// Current returns the ordinal of the calling thread's current GPU, as cudaSetDevice chose it, or else 0.
func Current() int {
	if installed == nil {
		return 0
	}
	return installed.current()
}

// OrdinalOf returns the ordinal of the GPU whose memory an address is in, and false if it is host memory.
func OrdinalOf(data unsafe.Pointer) (ordinal int, onDevice bool) {
	if installed == nil {
		return 0, false
	}
	return installed.holder(gpu.Pointer(uintptr(data)))
}

func probe(ordinal int) probed {
	once, _ := probes.LoadOrStore(ordinal, sync.OnceValue(func() probed { return gather(installed, ptx, ordinal) }))
	return once.(func() probed)()
}

// gather goes as far as it can. A nil system is one that was not built in.
func gather(s system, ptx func(gpu.Family) []byte, ordinal int) (p probed) {
	f := &p.facts
	f.Built, f.KernelsEmbedded = s != nil, true
	for family := range gpu.Families {
		*f.Kernels.of(family), f.KernelsEmbedded = NotTried, f.KernelsEmbedded && len(ptx(family)) > 0
	}
	if f.Built {
		if err := p.examine(s, ptx, ordinal); err != nil {
			f.Detail = Sanitize(err.Error())
		}
	}
	return p
}

func (p *probed) examine(s system, ptx func(gpu.Family) []byte, ordinal int) error {
	f := &p.facts
	count, err := s.devices()
	if f.DriverUsable = err == nil; err != nil {
		return err
	}
	if f.DevicePresent = ordinal >= 0 && ordinal < count; !f.DevicePresent {
		return fmt.Errorf("number %d was asked for, and %d are visible", ordinal, count)
	}
	if f.Device, f.Capability, err = s.describe(ordinal); err != nil || f.Capability < MinCapability() || !f.KernelsEmbedded {
		return err
	}
	driver, err := s.open(ordinal)
	if f.DriverUsable = err == nil; err != nil {
		return err
	}
	for family := range gpu.Families {
		*f.Kernels.of(family) = Loaded
		if failure := driver.load(family, ptx(family)); failure != nil {
			*f.Kernels.of(family), err = Failed, errors.Join(err, failure)
		}
	}
	if err == nil {
		p.device, err = gpu.Open(driver)
		f.StreamFailed = err != nil
	}
	if err != nil {
		driver.abandon()
	}
	return err
}
