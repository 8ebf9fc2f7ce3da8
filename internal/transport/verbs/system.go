package verbs

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// System is the RDMA stack of one machine. It is safe for concurrent use.
type System struct {
	// MemlockLimit returns how many bytes the process may pin, and false if there is no limit. A test may replace it before any use.
	MemlockLimit func() (bytes uint64, limited bool)

	sysfs    string
	library  func() (*Library, error)
	hardware func() topo.Hardware // only its GPUs and NUMA nodes count, since adapters come and go

	mu      sync.Mutex
	devices map[string]*device // those that are open and have not failed, by name; guarded by mu

	seenMu sync.Mutex
	seen   []Port // all that have been present; guarded by seenMu
}

// NewSystem returns the stack of the machine whose sysfs is mounted at a directory. It calls load when RDMA is first needed.
func NewSystem(sysfs string, load func() (*Library, error)) *System {
	return &System{
		MemlockLimit: memlockLimit,
		sysfs:        sysfs,
		hardware:     sync.OnceValue(func() topo.Hardware { return topo.ReadHardware(sysfs, nil) }),
		devices:      make(map[string]*device),
		library: sync.OnceValues(func() (*Library, error) {
			lib, err := load()
			if err == nil {
				// Without copy-on-fork in the kernel, a write after a fork would move this process off the pages that an adapter
				// knows. The call does nothing on a kernel that has it. It fails if another library has registered memory already.
				_ = lib.do("ibv_fork_init")
			}
			return lib, err
		}),
	}
}

// Host is this machine's stack. Package rdma replaces it during initialisation, as a database driver
// registers itself, so that only a program that imports that package is dynamically linked.
var Host = NewSystem("/sys", func() (*Library, error) { return nil, errors.New("this program does not import package rdma") })

// eachDevice calls visit for each device that this process may open now. A handle is valid only during its call.
func (s *System) eachDevice(visit func(lib *Library, name string, handle uintptr)) error {
	lib, err := s.library()
	if err != nil {
		return err
	}
	var count int32
	list, err := lib.create("ibv_get_device_list", uintptr(unsafe.Pointer(&count)))
	if errors.Is(err, syscall.ENOSYS) {
		return errors.New("the kernel has no RDMA support loaded (ib_uverbs)")
	} else if err != nil {
		return err
	}
	defer lib.destroy("ibv_free_device_list", list)
	for _, handle := range unsafe.Slice(at[uintptr](list), count) {
		name, _ := lib.call("ibv_get_device_name", handle)
		visit(lib, unix.BytePtrToString(at[byte](name)), handle)
	}
	return nil
}

// open returns a device with a reference for the caller. The device then stays open until it fails, and is opened anew after that.
func (s *System) open(name string) (*device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.devices[name] == nil {
		openErr := fmt.Errorf("%s has gone", name)
		listErr := s.eachDevice(func(lib *Library, listed string, handle uintptr) {
			if listed != name {
				return
			}
			var d *device
			if d, openErr = openDevice(s, lib, name, handle); openErr == nil {
				s.devices[name] = d
			}
		})
		if listErr != nil {
			return nil, listErr
		}
		if openErr != nil {
			return nil, openErr
		}
	}
	s.devices[name].refs.Add(1)
	return s.devices[name], nil
}

// retire fails a device's rails and gives up its memory regions. The device closes once those rails have.
func (s *System) retire(d *device, why error) {
	s.mu.Lock()
	current := s.devices[d.name] == d
	if current {
		delete(s.devices, d.name)
	}
	s.mu.Unlock()
	if current {
		d.fail(why)
		d.release()
	}
}

// Close retires every device.
func (s *System) Close() {
	s.mu.Lock()
	devices := slices.Collect(maps.Values(s.devices))
	s.mu.Unlock()
	for _, d := range devices {
		s.retire(d, errors.New("its adapter was closed"))
	}
}
