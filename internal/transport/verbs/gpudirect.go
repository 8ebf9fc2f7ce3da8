package verbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// peerMemoryModules are where sysfs shows the kernel modules that let ibv_reg_mr take device memory.
var peerMemoryModules = []string{"module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem", "kernel/mm/memory_peers/nv_mem_nc"}

func (s *System) hasPeerMemory() bool {
	return slices.ContainsFunc(peerMemoryModules, func(module string) bool {
		_, err := os.Stat(filepath.Join(s.sysfs, module, "version"))
		return err == nil
	})
}

// registerOnGPU makes a memory region of all of some device memory.
func (d *device) registerOnGPU(m *memory.Registered, access uintptr) (region uintptr, err error) {
	err = m.NoDmabuf
	if file := m.Dmabuf; file != nil {
		region, err = d.create("ibv_reg_dmabuf_mr", d.domain, uintptr(file.Offset), uintptr(len(m.Bytes)),
			addressOf(&m.Bytes[0]), uintptr(file.FD), access|accessRelaxedOrdering)
	}
	switch {
	case err == nil:
		return region, nil
	case d.system.hasPeerMemory():
		return d.register(m.Bytes, access)
	}
	return 0, fmt.Errorf("nvidia-peermem is not loaded, and dmabuf does not work: %w", err)
}

// reachesGPU returns nil if a port may use a GPU's memory in place, and has passed a test of that. Otherwise it says why not.
func (c *Config) reachesGPU(port *Port, gpu *memory.GPU) error {
	if c.MaxGPUDistance == topo.Self {
		return errors.New("TUTTI_GPUDIRECT is off")
	}
	distance := c.System.hardware().DistanceOf(claimOf(gpu), port.location)
	if distance > c.MaxGPUDistance {
		return fmt.Errorf("the path between %s and the GPU is %v, and not through PCIe switches alone; "+
			"TUTTI_GPUDIRECT=on would use it all the same", port.Name, distance)
	}
	d, err := c.System.open(port.adapter)
	if err != nil {
		return err
	}
	defer d.release()

	gpu.SampleMu.Lock()
	defer gpu.SampleMu.Unlock()
	d.mu.Lock()
	test := d.gpuTests[gpu]
	d.mu.Unlock()
	if test.isStale() {
		test.record(c.testGPU(port, gpu))
		d.mu.Lock()
		d.gpuTests[gpu] = test
		d.mu.Unlock()
	}
	if test.err != nil {
		return fmt.Errorf("%s: %w", port.Name, test.err)
	}
	return nil
}

func claimOf(gpu *memory.GPU) topo.Claim {
	address, _ := topo.ParsePCIAddress(gpu.PCIAddress) // without one, the GPU is at an unknown distance from everything
	return topo.Claim{GPU: cmp.Or(address, topo.NoSuchAddress)}
}

// testGPU has an adapter write a GPU's sample and read it back. Registration alone proves nothing, since an IOMMU or a
// PCIe switch may drop what the two send each other. The test has a queue pair of its own, which such a failure may break.
func (c *Config) testGPU(port *Port, gpu *memory.GPU) error {
	onHost, err := mapRegistered(os.Getpagesize())
	if err != nil {
		return err
	}
	defer unmapRegistered(onHost)
	r, err := c.newLoopback(port, nil)
	if err != nil {
		return err
	}
	defer r.close()
	sample := gpu.Sample.Bytes
	gpuKeys, gpuErr := r.device.pin(gpu.Sample, sample, forReads)
	hostKeys, hostErr := r.device.pin(onHost, onHost.Bytes, forReads)
	if err := cmp.Or(gpuErr, hostErr); err != nil {
		return err
	}
	pattern, result := onHost.Bytes[:8], onHost.Bytes[8:][:len(sample)]
	binary.NativeEndian.PutUint64(pattern, rand.Uint64())

	r.stageRead(sample[8:], gpuKeys.local, uint64(addressOf(&pattern[0])), hostKeys.remote)
	if err := r.postAndWait(c.ProbeLimit); err != nil {
		return fmt.Errorf("a test write to the GPU failed: %w", err)
	}
	r.stageRead(result, hostKeys.local, uint64(addressOf(&sample[0])), gpuKeys.remote)
	if err := r.postAndWait(c.ProbeLimit); err != nil {
		return fmt.Errorf("a test read of the GPU failed: %w", err)
	}
	if binary.NativeEndian.Uint64(result) != gpu.Mark || !slices.Equal(result[8:], pattern) {
		return errors.New("a test gave wrong data, as when an IOMMU or a PCIe switch's ACS is in the way")
	}
	return nil
}

// postAndWait posts what is staged, and waits for it to complete.
func (r *rail) postAndWait(limit time.Duration) error {
	if err := r.flush(true); err != nil {
		return err
	}
	return awaitCompletion([]*rail{r}, nil, limit)[0]
}

// newLoopback returns a queue pair that is connected to itself. It sends nothing on the wire.
func (c *Config) newLoopback(port *Port, wake func()) (*rail, error) {
	r, err := c.newRail(port, nil, wake)
	if err != nil {
		return nil, err
	}
	if err := r.connect(r.own); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

// flushGPU starts a read of one byte of device memory through a rail's adapter. PCIe keeps that behind the adapter's
// earlier writes, so kernels see those once it has completed. It returns the read's ticket, or 0 if there is no room for it yet.
func (s *Stream) flushGPU(r *rail, address uint64, key uint32) uint64 {
	if r.loopback == nil {
		loopback, err := s.provider.newLoopback(&r.Port, r.wake)
		if err != nil {
			s.note(err)
			return 0
		}
		r.loopback = loopback
		s.queuePairs = append(s.queuePairs, loopback)
		s.note(s.Watch(loopback.descriptor()))
	}
	if s.err != nil || !r.loopback.hasRoom(1) {
		return 0
	}
	r.loopback.stageRead(s.sink[:1], r.localKey, address, key)
	s.note(r.loopback.flush(true))
	return r.loopback.posted
}
