package verbs

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	errPortDown      = errors.New("its port went down")
	errAdapterFailed = errors.New("its adapter failed or was reset")
)

// startEvents starts the goroutine that reads the device's asynchronous events. They are the only prompt news of a port
// that goes down, since work on such a port fails only after the queue pair's timeout, if at all.
func (d *device) startEvents() error {
	fd, err := unix.FcntlInt(uintptr(at[cContext](d.context).asyncFD), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.SetNonblock(fd, true)
	d.events = os.NewFile(uintptr(fd), d.name)
	d.eventsEnded = make(chan struct{})
	go d.readEvents()
	return err
}

func (d *device) stopEvents() {
	if d.events != nil {
		_ = d.events.Close()
		<-d.eventsEnded
	}
}

// readEvents goes on after the device has failed, because destroying a queue pair waits until its events are acknowledged.
func (d *device) readEvents() {
	defer close(d.eventsEnded)
	file, _ := d.events.SyscallConn() // fails only for a nil file
	event := new(cAsyncEvent)
	_ = file.Read(func(uintptr) (ended bool) {
		for {
			err := d.do("ibv_get_async_event", d.context, uintptr(unsafe.Pointer(event)))
			switch {
			case errors.Is(err, syscall.EAGAIN):
				return false
			case errors.Is(err, syscall.EINTR):
			case err != nil: // the kernel has removed the device
				go d.system.retire(d, errAdapterFailed)
				return true
			default:
				d.handle(event)
				_ = d.do("ibv_ack_async_event", uintptr(unsafe.Pointer(event)))
			}
		}
	})
}

func (d *device) handle(event *cAsyncEvent) {
	onPort := func(r *rail) bool { return r.number == uint8(event.element) }
	switch event.kind {
	case eventDeviceFatal:
		go d.system.retire(d, errAdapterFailed) // which may close the device, and so wait for this goroutine
	case eventPortError:
		d.failRails(errPortDown, onPort)
	case eventLIDChange:
		d.failRails(errors.New("the subnet manager changed its port's address"), onPort)
	case eventQueueError:
		d.failRails(errors.New("its completion queue failed"), func(r *rail) bool { return r.queue == event.element })
	case eventPairFatal, eventPairRequestError, eventPairAccessError:
		d.failRails(errors.New("its queue pair failed"), func(r *rail) bool { return addressOf(r.qp) == event.element })
	}
}
