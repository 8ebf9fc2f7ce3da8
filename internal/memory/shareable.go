package memory

import (
	"slices"
	"sort"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// Shareable is memory that another process on this host can map.
type Shareable struct {
	Bytes []byte
	FD    int

	holders int // its maker until Free, and each Hold
	freed   bool
}

var shareable struct {
	sync.Mutex
	all []*Shareable // by falling address, since the kernel hands them out that way and most are then appended
}

// Alloc returns size bytes of zeroed, shareable memory.
func Alloc(size int) ([]byte, error) {
	fd, err := sys.NewMemory(size)
	if err != nil {
		return nil, err
	}
	bytes, err := sys.MapMemory(fd, size)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	shareable.Lock()
	defer shareable.Unlock()
	shareable.all = slices.Insert(shareable.all, placeOf(unsafe.Pointer(&bytes[0])), &Shareable{Bytes: bytes, FD: fd, holders: 1})
	return bytes, nil
}

// placeOf returns the index of the nearest allocation that starts at or below an address, or their number if none does.
func placeOf(address unsafe.Pointer) int {
	return sort.Search(len(shareable.all), func(i int) bool { return shareable.all[i].Offset(address) >= 0 })
}

// nearest returns the only allocation that an address can lie in, or nil.
func nearest(address unsafe.Pointer) *Shareable {
	i := placeOf(address)
	if i == len(shareable.all) {
		return nil
	}
	return shareable.all[i]
}

// Free ends the allocation that starts at an address, once nothing holds it. It reports false if there is none.
func Free(start unsafe.Pointer) bool {
	shareable.Lock()
	defer shareable.Unlock()
	s := nearest(start)
	if s == nil || s.freed || s.Offset(start) != 0 {
		return false
	}
	s.freed = true
	s.release()
	return true
}

// Hold returns the allocation that a view lies in, or nil. It lasts until Release.
func Hold(v View) *Shareable {
	shareable.Lock()
	defer shareable.Unlock()
	s := nearest(v.Data)
	if s == nil || s.Offset(v.Data) > len(s.Bytes)-max(v.Size(), 1) {
		return nil
	}
	s.holders++
	return s
}

// Offset returns how far an address is from the start.
func (s *Shareable) Offset(address unsafe.Pointer) int {
	return int(uintptr(address) - uintptr(unsafe.Pointer(&s.Bytes[0])))
}

// Release undoes Hold.
func (s *Shareable) Release() {
	shareable.Lock()
	defer shareable.Unlock()
	s.release()
}

func (s *Shareable) release() {
	if s.holders--; s.holders == 0 {
		i := placeOf(unsafe.Pointer(&s.Bytes[0]))
		shareable.all = slices.Delete(shareable.all, i, i+1)
		_ = unix.Munmap(s.Bytes)
		_ = unix.Close(s.FD)
	}
}
