package verbstest

import (
	"encoding/binary"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// eventQueue holds the events that the kernel would keep behind a file descriptor.
// Its eventfd counts them, and so is readable exactly when there are some.
type eventQueue[T any] struct {
	fabric *Fabric
	fd     int
	events []T
	closed bool
}

func newEventQueue[T any](f *Fabric) (*eventQueue[T], syscall.Errno) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_SEMAPHORE)
	if err != nil {
		return nil, syscall.EMFILE
	}
	return &eventQueue[T]{fabric: f, fd: fd}, 0
}

func (q *eventQueue[T]) check(err error) {
	if err != nil {
		q.fabric.violate("the caller has read or closed the descriptor of a channel or context: %v", err)
	}
}

func (q *eventQueue[T]) push(event T) {
	q.events = append(q.events, event)
	_, err := unix.Write(q.fd, binary.NativeEndian.AppendUint64(nil, 1))
	q.check(err)
}

func (q *eventQueue[T]) decrement() {
	var count [8]byte
	_, err := unix.Read(q.fd, count[:])
	q.check(err)
}

// pop returns the oldest event. If there is none and the descriptor is blocking, it releases the mutex and waits.
func (q *eventQueue[T]) pop() (event T, errno syscall.Errno) {
	for len(q.events) == 0 {
		if q.closed || q.fabric.closed {
			return event, syscall.EBADF
		}
		flags, err := unix.FcntlInt(uintptr(q.fd), unix.F_GETFL, 0)
		q.check(err)
		if err != nil || flags&unix.O_NONBLOCK != 0 {
			return event, syscall.EAGAIN
		}
		q.fabric.unlocked(func() {
			const milliseconds = 20 // closing a descriptor does not end a poll of it
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(q.fd), Events: unix.POLLIN}}, milliseconds)
		})
	}
	event, q.events = q.events[0], q.events[1:]
	q.decrement()
	return event, 0
}

// withdraw drops unread events, as the kernel does when their object is destroyed.
func (q *eventQueue[T]) withdraw(matches func(T) bool) {
	before := len(q.events)
	q.events = slices.DeleteFunc(q.events, matches)
	for range before - len(q.events) {
		q.decrement()
	}
}

func (q *eventQueue[T]) close() {
	q.closed = true
	q.events = nil
	q.check(unix.Close(q.fd))
}

// broadcast sends an event about a port or the whole device to every open context.
func (d *device) broadcast(event cAsyncEvent) {
	if d.dead && event.kind != eventDeviceFatal {
		return
	}
	for _, c := range d.contexts {
		c.events.push(event)
	}
}

func (c *deviceContext) getEvent(args arguments) (uintptr, syscall.Errno) {
	event, errno := c.events.pop()
	if errno != 0 {
		return 0, errno
	}
	if subject, ok := lookup[object](event.element); ok {
		subject.base().unacked++
	}
	*at[cAsyncEvent](args[0]) = event
	return 0, 0
}

// ackAsyncEvent does nothing for an event about a port or a device, as in the real library.
func (h *Host) ackAsyncEvent(args arguments) (uintptr, syscall.Errno) {
	subject, ok := lookup[object](at[cAsyncEvent](args[0]).element)
	if !ok {
		return 0, 0
	}
	o := subject.base()
	h.fabric.unlocked(func() { // the event may belong to another fabric than the function's address
		o.fabric.locked(func() { o.fabric.acknowledge(&o.unacked, 1) })
	})
	return 0, 0
}

func (f *Fabric) acknowledge(unacked *int, n int) {
	if n > *unacked {
		f.violate("more events were acknowledged than had been read")
	}
	*unacked = max(*unacked-n, 0)
}

// retire ends the events of a queue pair or completion queue that is being destroyed. It drops the unread ones,
// and releases the mutex while it waits for the others to be acknowledged. The real library would wait for ever.
func (c *deviceContext) retire(function string, address uintptr, unacked func() int) {
	c.events.withdraw(func(event cAsyncEvent) bool { return event.element == address })
	deadline := time.Now().Add(c.fabric.ackLimit)
	for unacked() > 0 {
		if time.Now().After(deadline) {
			c.fabric.violate("%s on %v hangs, because events have not been acknowledged", function, c.device.adapter)
			return
		}
		c.fabric.unlocked(func() { time.Sleep(time.Millisecond) })
	}
}
