package sys

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW

// NewMemory returns a memfd with size bytes of zeroed memory, sealed at that size. The memory has no name in any file
// system, so it is freed when its last descriptor and mapping are gone.
func NewMemory(size int) (int, error) {
	fd, err := unix.MemfdCreate("tutti", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, fmt.Errorf("memfd_create: %w", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, sizeSeals|unix.F_SEAL_SEAL)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, fmt.Errorf("size shared memory to %d bytes: %w", size, err)
	}
	return fd, nil
}

// MapMemory maps what NewMemory made. It insists on the seals, since touching
// memory that a peer truncated would kill this process.
func MapMemory(fd, size int) ([]byte, error) {
	return mapSealed(fd, size, unix.PROT_READ|unix.PROT_WRITE)
}

// ViewMemory is MapMemory for reading only.
func ViewMemory(fd, size int) ([]byte, error) { return mapSealed(fd, size, unix.PROT_READ) }

func mapSealed(fd, size, protection int) ([]byte, error) {
	var stat unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err = errors.Join(err, unix.Fstat(fd, &stat)); err != nil {
		return nil, fmt.Errorf("inspect shared memory: %w", err)
	}
	if seals&sizeSeals != sizeSeals || stat.Size != int64(size) {
		return nil, fmt.Errorf("shared memory has %d bytes and seals %#x, want %d bytes, sealed", stat.Size, seals, size)
	}
	memory, err := unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of shared memory: %w", size, err)
	}
	return memory, nil
}
