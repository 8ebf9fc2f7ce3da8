package progress

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// watchedSocket is a socket pair, with a watch that has yet to be armed.
type watchedSocket struct {
	Watch
	own, peer int
	ready     chan struct{}
}

func newWatchedSocket(t *testing.T, set *epollSet) *watchedSocket {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	w := &watchedSocket{own: pair[0], peer: pair[1], ready: make(chan struct{}, 8)}
	w.Watch = set.newWatch(func() { w.ready <- struct{}{} })
	t.Cleanup(func() {
		w.Close()
		_, _ = unix.Close(w.own), unix.Close(w.peer)
	})
	return w
}

func (w *watchedSocket) arm() bool {
	return w.Arm([]unix.PollFd{{Fd: -1}, {Fd: int32(w.own), Events: unix.POLLIN}})
}

func (w *watchedSocket) write() { _, _ = unix.Write(w.peer, []byte{1}) }

func (w *watchedSocket) calledWithin(limit time.Duration) bool {
	select {
	case <-w.ready:
		return true
	case <-time.After(limit):
		return false
	}
}

func TestAWatchCallsOnceForEachArming(t *testing.T) {
	var set epollSet
	t.Cleanup(func() {
		if set.file != nil {
			t.Error("the set outlived its last watch")
		}
	})
	w := newWatchedSocket(t, &set)
	for range 2 { // the second time, the socket is ready before it is watched
		if !w.arm() {
			t.Fatal("the socket could not be watched")
		}
		w.write()
		if !w.calledWithin(time.Minute) {
			t.Fatal("no call came")
		}
		w.write()
		if w.calledWithin(20 * time.Millisecond) {
			t.Error("a second call came")
		}
		w.Disarm()
	}
}

func TestAWatchLeavesADescriptorThatHasBecomeAnothers(t *testing.T) {
	var set epollSet
	old, current := newWatchedSocket(t, &set), newWatchedSocket(t, &set)
	old.arm()
	// The old socket is closed, and its number comes back as the current one.
	if err := unix.Dup3(current.own, old.own, unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	old.own, current.own = current.own, old.own
	if !current.arm() {
		t.Fatal("the socket could not be watched")
	}
	old.Disarm()
	current.write()
	if !current.calledWithin(time.Minute) {
		t.Error("no call came")
	}
}
