package verbs

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// pinStride is the distance between the parts in which large host memory is pinned. Each part reaches one frame into the
// next, so that any frame lies within one. Pinning a part takes some milliseconds, for which the progress thread is held.
const pinStride = 32 << 20

// The access that memory regions give. An adapter writes what it has read into memory that is only locally writable.
const (
	forReads       = accessLocalWrite | accessRemoteRead
	forPeersWrites = accessLocalWrite | accessRemoteWrite
)

// keys give access to a memory region: one for this end's work requests, and one for the peer's.
type keys struct {
	local, remote uint32
	readOnly      bool
}

type pinKey struct {
	memory *memory.Registered
	part   int
}

// pin is a memory region. It is made once, outside the device's lock, since that may take seconds.
type pin struct {
	mu     sync.Mutex // guards the rest
	region uintptr
	keys   keys
	closed bool
	attempt
}

// attempt is the outcome of something that is too dear to try each time that it is wanted, but whose failure may pass.
type attempt struct {
	err  error
	made time.Time // zero before the first
}

func (a *attempt) record(err error) { *a = attempt{err, time.Now()} }

// isStale reports whether it is time for another attempt.
func (a *attempt) isStale() bool {
	const pause = 10 * time.Second
	return a.made.IsZero() || a.err != nil && time.Since(a.made) > pause
}

var errDeregistered = errors.New("the memory has been deregistered")

// pin returns the keys of a buffer within some registered memory, and pins that if the device has not yet.
// All callers must ask for the same access to one memory.
func (d *device) pin(m *memory.Registered, buffer []byte, access uintptr) (keys, error) {
	key, bytes := pinKey{memory: m}, m.Bytes
	if !m.Whole && m.GPU == nil {
		key.part = m.Offset(buffer) / pinStride
		bytes = bytes[key.part*pinStride:]
		bytes = bytes[:min(len(bytes), pinStride+transport.MaxStreamPayload)]
	}
	p, err := d.pinAt(key)
	if err != nil {
		return keys{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.region == 0 && !p.closed && p.isStale() {
		p.record(p.open(d, m, bytes, access))
	}
	return p.keys, p.err
}

// pinAt returns the device's entry for a part of some memory, and adds it if need be.
func (d *device) pinAt(key pinKey) (*pin, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure != nil {
		return nil, d.failure
	}
	if p := d.pins[key]; p != nil {
		return p, nil
	}
	p := new(pin)
	unpin := func() {
		d.mu.Lock()
		delete(d.pins, key)
		d.mu.Unlock()
		p.close(d)
	}
	if !key.memory.OnDeregister(unpin) {
		return nil, errDeregistered
	}
	d.pins[key] = p
	return p, nil
}

func (p *pin) open(d *device, m *memory.Registered, bytes []byte, access uintptr) (err error) {
	if m.GPU != nil {
		p.region, err = d.registerOnGPU(m, access)
	} else {
		p.region, err = d.register(bytes, access)
	}
	p.keys.readOnly = m.GPU == nil && errors.Is(err, unix.EFAULT) // a file may be mapped so
	if p.keys.readOnly {
		p.region, err = d.register(bytes, accessRemoteRead)
	}
	if err == nil {
		d.refs.Add(1)
		p.keys.local, p.keys.remote = at[cRegion](p.region).lkey, at[cRegion](p.region).rkey
	}
	return err
}

func (p *pin) close(d *device) {
	p.mu.Lock()
	region := p.region
	d.destroy("ibv_dereg_mr", region)
	p.region, p.closed, p.err = 0, true, errDeregistered
	p.mu.Unlock()
	if region != 0 {
		d.release()
	}
}

// register makes a memory region. It asks for relaxed ordering on PCIe, without which some processors take an adapter's
// writes far below its speed. The library drops that flag where the kernel does not know it.
func (d *device) register(bytes []byte, access uintptr) (region uintptr, err error) {
	start, size := addressOf(&bytes[0]), uintptr(len(bytes))
	if d.has("ibv_reg_mr_iova2") {
		region, err = d.create("ibv_reg_mr_iova2", d.domain, start, size, start, access|accessRelaxedOrdering)
	} else {
		region, err = d.create("ibv_reg_mr", d.domain, start, size, access)
	}
	return region, withMemlock(err)
}

func memlockLimit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	var capabilities [2]unix.CapUserData
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return limit.Cur, limit.Cur != unix.RLIM_INFINITY && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0
}

var errMemlock = errors.New("memlock is limited (ulimit -l), and what it allows is kept for links")

// withMemlock names the memlock limit in an error that it may have caused.
func withMemlock(err error) error {
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) {
		return err
	}
	if limit, limited := memlockLimit(); limited {
		return fmt.Errorf("%w: the memlock limit of %d KiB is too low (ulimit -l)", err, limit>>10)
	}
	return err
}

// mapRegistered returns zeroed memory of the package's own, which unmapRegistered frees. Lookup does not find it.
func mapRegistered(size int) (*memory.Registered, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map memory for RDMA: %w", err)
	}
	_ = unix.Madvise(bytes, unix.MADV_DONTFORK) // no child needs it, so a fork need not copy it
	return &memory.Registered{Bytes: bytes, Whole: true}, nil
}

func unmapRegistered(m *memory.Registered) {
	if m != nil {
		m.Deregister()
		_ = unix.Munmap(m.Bytes)
	}
}
