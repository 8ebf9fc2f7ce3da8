package memory

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// Identity lets another process on this host map a shareable allocation, with no help from its owner. That process must
// be allowed to see the owner's descriptors in /proc, which takes the same user and the same PID namespace.
type Identity struct {
	PID, FD       int32
	Device, Inode uint64 // prove that the process and the descriptor are the right ones
	Size          int
}

func identify(fd, size int) (Identity, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return Identity{}, fmt.Errorf("inspect shared memory: %w", err)
	}
	return Identity{PID: int32(os.Getpid()), FD: int32(fd), Device: stat.Dev, Inode: stat.Ino, Size: size}, nil
}

// View maps the allocation for reading. The caller must unmap it.
func (id Identity) View() ([]byte, error) {
	// O_PATH does not open the file, which could have effects if it is some other process's device or pipe.
	path := fmt.Sprintf("/proc/%d/fd/%d", id.PID, id.FD)
	found, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	defer func() { _ = unix.Close(found) }()
	theirs, err := identify(found, id.Size)
	if err != nil {
		return nil, err
	}
	if theirs.Device != id.Device || theirs.Inode != id.Inode {
		return nil, fmt.Errorf("%s is another file, so its process may be in another PID namespace", path)
	}
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", found), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open %s for reading: %w", path, err)
	}
	defer func() { _ = unix.Close(fd) }()
	return sys.ViewMemory(fd, id.Size)
}
