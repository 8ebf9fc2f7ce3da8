package cuda

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// system is the part of the driver API that needs no open device. Tests replace it.
type system interface {
	// devices starts the driver, and counts the visible GPUs.
	devices() (int, error)
	// absent reports whether there is no driver, or one that shows no device.
	absent() bool
	// current returns the ordinal of the calling thread's GPU.
	current() int
	// holder returns the GPU whose memory an address is in.
	holder(gpu.Pointer) (ordinal int, onDevice bool)
	describe(ordinal int) (name string, capability int, err error)
	// open retains a GPU's primary context.
	open(ordinal int) (loader, error)
}

// loader is the driver of a GPU whose kernels are yet to be loaded.
type loader interface {
	gpu.Driver
	load(family gpu.Family, ptx []byte) error
	// abandon undoes open.
	abandon()
}

// probed is the outcome of a probe.
type probed struct {
	facts  Facts
	device *gpu.Device // nil unless the GPU can be used
}

// usable caches the probes that succeeded, by ordinal.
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

// gather probes a GPU, and records the facts up to the first obstacle. The system is nil in a build without CUDA.
func gather(s system, ptx func(gpu.Family) []byte, ordinal int) (p probed) {
	f := &p.facts
	f.Built = s != nil
	f.KernelsEmbedded = true
	for family := range gpu.Families {
		*f.Kernels.of(family) = NotTried
		if len(ptx(family)) == 0 {
			f.KernelsEmbedded = false
		}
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
	f.DriverUsable = err == nil
	if err != nil {
		return err
	}
	f.DevicePresent = ordinal >= 0 && ordinal < count
	if !f.DevicePresent {
		return fmt.Errorf("number %d was asked for, and %d are visible", ordinal, count)
	}
	f.Device, f.Capability, err = s.describe(ordinal)
	if err != nil || f.Capability < MinCapability() || !f.KernelsEmbedded {
		return err
	}
	driver, err := s.open(ordinal)
	f.DriverUsable = err == nil
	if err != nil {
		return err
	}
	for family := range gpu.Families {
		*f.Kernels.of(family) = Loaded
		if failure := driver.load(family, ptx(family)); failure != nil {
			*f.Kernels.of(family) = Failed
			err = errors.Join(err, failure)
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
