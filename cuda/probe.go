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
	// absent reports whether there is no driver, or one that shows no device.
	absent() bool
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

// usable has the probes that succeeded, by ordinal.
var usable = struct {
	sync.Mutex
	probes map[int]probed
}{probes: make(map[int]probed)}

// Probe finds out whether a GPU can be used, and returns what it saw. It leaves the caller's current
// context as it was. A usable GPU keeps its primary context, and is not probed again unless the program resets it.
// A failure is not remembered, since it may be a passing lack of memory.
func Probe(ordinal int) Facts { return probe(ordinal).facts }

// Count returns the number of GPUs that are visible, which is 0 if the driver cannot be used.
func Count() (count int) {
	if installed != nil {
		count, _ = installed.devices()
	}
	return count
}

// Absent reports whether the process can have no device memory at all: no driver is installed, or no GPU is visible.
// A GPU that is there and cannot be used is not absent. With the build tag nocuda, every GPU is.
func Absent() bool { return installed == nil || installed.absent() }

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
	usable.Lock()
	defer usable.Unlock()
	if p, known := usable.probes[ordinal]; known && !p.device.HasBeenReset() {
		return p
	}
	delete(usable.probes, ordinal)
	p := gather(installed, ptx, ordinal)
	if p.device != nil {
		usable.probes[ordinal] = p
	}
	return p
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
