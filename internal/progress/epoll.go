package progress

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// epollSet serves all the watches of a process with one descriptor and one goroutine, which exist only while a watch does.
// The goroutine waits in the Go runtime's poller, and so holds no thread.
//
// A link may close a watched descriptor at any time. The kernel then drops its entry, and the number may come back as
// another watch's socket. So a watch deletes only the entries that it still owns.
type epollSet struct {
	mu      sync.Mutex // guards every field
	watches int
	file    *os.File // nil if there is no watch, or if the process was out of descriptors
	fd      int      // of file
	served  chan struct{}
	owners  map[int32]*epollWatch // by descriptor
}

var processEpoll epollSet

// epollWatch implements Watch.
type epollWatch struct {
	set   *epollSet
	ready func()
	armed []int32 // guarded by set.mu
}

func (s *epollSet) newWatch(ready func()) Watch {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watches++
	s.open() // Arm tries again if this fails
	return &epollWatch{set: s, ready: ready}
}

// open makes the set unless it exists, and reports whether it does.
func (s *epollSet) open() bool {
	if s.file != nil {
		return true
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return false
	}
	_ = unix.SetNonblock(fd, true) // which has NewFile give it to the runtime's poller
	file := os.NewFile(uintptr(fd), "epoll")
	raw, err := file.SyscallConn()
	if err != nil || file.SetReadDeadline(time.Time{}) != nil { // only a file in the poller has deadlines
		_ = file.Close()
		return false
	}
	s.file, s.fd = file, fd
	s.served = make(chan struct{})
	s.owners = make(map[int32]*epollWatch)
	go s.serve(raw, s.served)
	return true
}

// serve calls the owner of each descriptor that is ready, until the set's file is closed.
func (s *epollSet) serve(raw syscall.RawConn, served chan<- struct{}) {
	defer close(served)
	events := make([]unix.EpollEvent, 64)
	_ = raw.Read(func(fd uintptr) (done bool) {
		for {
			n, err := unix.EpollWait(int(fd), events, 0)
			if errors.Is(err, unix.EINTR) {
				continue
			}
			if n <= 0 {
				return false
			}
			for _, event := range events[:n] {
				if owner := s.ownerOf(event.Fd); owner != nil {
					owner.ready()
				}
			}
		}
	})
}

func (s *epollSet) ownerOf(fd int32) *epollWatch {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.owners[fd]
}

func (w *epollWatch) Arm(fds []unix.PollFd) bool {
	s := w.set
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.open() {
		return false
	}
	for _, fd := range fds {
		if fd.Fd < 0 {
			continue
		}
		event := unix.EpollEvent{Events: uint32(fd.Events) | unix.EPOLLONESHOT, Fd: fd.Fd} // poll and epoll have the same bits
		if unix.EpollCtl(s.fd, unix.EPOLL_CTL_ADD, int(fd.Fd), &event) != nil {
			w.disarm()
			return false
		}
		s.owners[fd.Fd] = w
		w.armed = append(w.armed, fd.Fd)
	}
	return true
}

func (w *epollWatch) Disarm() {
	w.set.mu.Lock()
	defer w.set.mu.Unlock()
	w.disarm()
}

// disarm deletes the entries, and does not just disable them, since the kernel visits even a disabled one for each packet.
func (w *epollWatch) disarm() {
	s := w.set
	for _, fd := range w.armed {
		if s.owners[fd] == w {
			_ = unix.EpollCtl(s.fd, unix.EPOLL_CTL_DEL, int(fd), nil) // it fails if the descriptor has been closed
			delete(s.owners, fd)
		}
	}
	w.armed = w.armed[:0]
}

func (w *epollWatch) Close() {
	s := w.set
	s.mu.Lock()
	w.disarm()
	s.watches--
	file, served := s.file, s.served
	last := s.watches == 0 && file != nil
	if last {
		s.file, s.owners = nil, nil
	}
	s.mu.Unlock()

	if last {
		_ = file.Close() // outside the lock, since it waits for serve, which takes the lock
		<-served
	}
}
