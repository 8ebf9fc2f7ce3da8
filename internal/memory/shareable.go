package memory

import (
	"slices"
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
	all []*Shareable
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
	shareable.all = append(shareable.all, &Shareable{Bytes: bytes, FD: fd, holders: 1})
	return bytes, nil
}

// Free ends the allocation that starts at an address, once nothing holds it. It reports false if there is none.
func Free(start unsafe.Pointer) bool {
	shareable.Lock()
	defer shareable.Unlock()
	for _, s := range shareable.all {
		if !s.freed && s.Offset(start) == 0 {
			s.freed = true
			s.release()
			return true
		}
	}
	return false
}

// Hold returns the allocation that a view lies in, or nil. It lasts until Release.
func Hold(v View) *Shareable {
	shareable.Lock()
	defer shareable.Unlock()
	for _, s := range shareable.all {
		if offset := s.Offset(v.Data); offset >= 0 && offset <= len(s.Bytes)-max(v.Size(), 1) {
			s.holders++
			return s
		}
	}
	return nil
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
		shareable.all = slices.DeleteFunc(shareable.all, func(other *Shareable) bool { return other == s })
		_ = unix.Munmap(s.Bytes)
		_ = unix.Close(s.FD)
	}
}
