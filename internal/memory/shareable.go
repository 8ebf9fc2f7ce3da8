package memory

import (
	"fmt"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// Shareable is memory that another process on this host can map.
type Shareable struct {
	Bytes    []byte
	Identity Identity
	Serial   uint64 // counts the process's allocations, from 1

	registered *Registered

	// The lock of allocations guards these.
	holders int         // one for the caller of Alloc until it calls Free, and one for each Hold
	freed   atomic.Bool // is also read without the lock
	exposed bool        // peers may have mappings that they do not know to drop
}

// FD returns the descriptor of the memory's file.
func (s *Shareable) FD() int { return int(s.Identity.FD) }

// allocations is the process's table of shareable memory.
var allocations struct {
	sync.Mutex
	// all is sorted by falling address. The kernel hands out addresses in that order, so most insertions are at the end.
	all  []*Shareable
	made atomic.Uint64 // allocations so far; is also read without the lock
}

// Alloc returns size bytes of zeroed, shareable memory.
func Alloc(size int) ([]byte, error) {
	if size > sys.TotalMemory() { // the kernel would grant it, and kill the process when it is used
		return nil, fmt.Errorf("%d bytes are more than this machine has: %w", size, unix.ENOMEM)
	}
	fd, err := sys.NewMemory(size)
	if err != nil {
		return nil, err
	}
	identity, err := identify(fd, size)
	var bytes []byte
	if err == nil {
		bytes, err = sys.MapMemory(fd, size)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	allocations.Lock()
	defer allocations.Unlock()
	s := &Shareable{Bytes: bytes, Identity: identity, Serial: allocations.made.Add(1), registered: Register(bytes), holders: 1}
	allocations.all = slices.Insert(allocations.all, indexOf(unsafe.Pointer(&bytes[0])), s)
	return bytes, nil
}

// indexOf returns the index of the nearest allocation that starts at or below an address, or their number if none does.
func indexOf(address unsafe.Pointer) int {
	return sort.Search(len(allocations.all), func(i int) bool { return allocations.all[i].Offset(address) >= 0 })
}

// nearest returns the only allocation that an address can lie in, or nil.
func nearest(address unsafe.Pointer) *Shareable {
	i := indexOf(address)
	if i == len(allocations.all) {
		return nil
	}
	return allocations.all[i]
}

// Free ends the allocation that starts at an address, once nothing holds it. It reports false if there is none.
func Free(start unsafe.Pointer) bool {
	allocations.Lock()
	defer allocations.Unlock()
	s := nearest(start)
	if s == nil || s.freed.Load() || s.Offset(start) != 0 {
		return false
	}
	s.freed.Store(true)
	s.release()
	return true
}

// Hold returns the allocation in which a view lies, or nil. The allocation stays mapped until Release, even if it is
// freed.
func Hold(v View) *Shareable {
	allocations.Lock()
	defer allocations.Unlock()
	s := nearest(v.Data)
	if s == nil || s.Offset(v.Data) > len(s.Bytes)-max(v.Size(), 1) {
		return nil
	}
	s.holders++
	return s
}

// Expose returns the allocation in which a buffer lies, or nil. It notes that peers may map the allocation by its Identity.
func Expose(buffer []byte) *Shareable {
	if allocations.made.Load() == 0 {
		return nil
	}
	allocations.Lock()
	defer allocations.Unlock()
	s := nearest(unsafe.Pointer(&buffer[0]))
	if s == nil || !s.Contains(buffer) {
		return nil
	}
	s.exposed = true
	return s
}

// Contains reports whether the allocation has not been freed, and a buffer that is not empty lies in it.
func (s *Shareable) Contains(buffer []byte) bool {
	offset := s.Offset(unsafe.Pointer(&buffer[0]))
	return offset >= 0 && offset <= len(s.Bytes)-len(buffer) && !s.freed.Load()
}

// Offset returns the distance in bytes from the start of the allocation to an address.
func (s *Shareable) Offset(address unsafe.Pointer) int {
	return int(uintptr(address) - uintptr(unsafe.Pointer(&s.Bytes[0])))
}

// Release undoes Hold.
func (s *Shareable) Release() {
	allocations.Lock()
	defer allocations.Unlock()
	s.release()
}

func (s *Shareable) release() {
	s.holders--
	if s.holders == 0 {
		i := indexOf(unsafe.Pointer(&s.Bytes[0]))
		allocations.all = slices.Delete(allocations.all, i, i+1)
		s.registered.Deregister()
		if s.exposed { // the peers' mappings would keep the pages
			_ = unix.Fallocate(s.FD(), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(s.Bytes)))
		}
		_ = unix.Munmap(s.Bytes)
		_ = unix.Close(s.FD())
	}
}
