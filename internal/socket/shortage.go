package socket

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"
)

// A process that is out of file descriptors can neither dial nor accept. That may pass at once, as when
// a burst of connections ends. If it does not, trying again until a deadline would only hide the cause.
const (
	// shortageLimit is how long a shortage lasts before it counts.
	shortageLimit = time.Second
	// shortageGap ends a shortage. It is well above the pause between two attempts to dial or accept.
	shortageGap = 500 * time.Millisecond
)

// shortage is this process's latest spell without descriptors.
var shortage struct {
	sync.Mutex
	began, latest time.Time
	watchers      map[*func(error)]struct{}
}

// OutOfDescriptors reports whether an error is for want of a file descriptor.
func OutOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// Shortage returns an error that names the limit behind a lack of descriptors.
func Shortage(err error) error {
	if errors.Is(err, syscall.ENFILE) {
		return fmt.Errorf("%w: raise the sysctl fs.file-max", syscall.ENFILE)
	}
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // cannot fail
	return fmt.Errorf("%w: the limit is %d, which ulimit -n raises", syscall.EMFILE, limit.Cur)
}

// NoteShortage is told the error of each attempt to make or take a connection.
func NoteShortage(err error) {
	if !OutOfDescriptors(err) {
		return
	}
	shortage.Lock()
	defer shortage.Unlock()
	now := time.Now()
	if now.Sub(shortage.latest) > shortageGap {
		shortage.began = now
	}
	shortage.latest = now
	if now.Sub(shortage.began) >= shortageLimit {
		for watcher := range shortage.watchers {
			go (*watcher)(Shortage(err))
		}
		clear(shortage.watchers)
	}
}

// LastingShortage reports whether an attempt failed for want of descriptors, and has been failing for too long to try again.
func LastingShortage(err error) bool {
	if !OutOfDescriptors(err) {
		return false
	}
	shortage.Lock()
	defer shortage.Unlock()
	return shortage.latest.Sub(shortage.began) >= shortageLimit
}

// ShortSince reports whether this process has lacked a descriptor to dial or accept with since some time.
func ShortSince(t time.Time) bool {
	shortage.Lock()
	defer shortage.Unlock()
	return shortage.latest.After(t)
}

// AfterShortage calls f once, on its own goroutine, if this process is lastingly out of descriptors before stop is called.
func AfterShortage(f func(error)) (stop func()) {
	shortage.Lock()
	defer shortage.Unlock()
	if shortage.watchers == nil {
		shortage.watchers = make(map[*func(error)]struct{})
	}
	shortage.watchers[&f] = struct{}{}
	return func() {
		shortage.Lock()
		defer shortage.Unlock()
		delete(shortage.watchers, &f)
	}
}
