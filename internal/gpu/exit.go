package gpu

import (
	"sync/atomic"
	"time"
)

// exitTime is far longer than a process takes to end. If the process is still there afterwards, all goes on as usual.
const exitTime = 10 * time.Second

// exitBy is the time by which the process should have ended, or nil. ExpectExit writes it.
var exitBy atomic.Pointer[time.Time]

// ExpectExit says that the process is about to end. Held streams then stay held, since the program's other threads
// could otherwise still save a wrong result. Nothing is freed in the background, since the driver may be unloading.
func ExpectExit() { exitBy.Store(new(time.Now().Add(exitTime))) }

// LimitHolds is ExpectExit for an exit that held streams may be blocking.
// It releases them if the process is still there when it should have ended.
func LimitHolds() {
	ExpectExit()
	for _, d := range openDevices() {
		for _, c := range d.currentClients() {
			c.ReleaseStreams()
		}
	}
}

// OnHold sets a function to be called whenever a failure holds one of the device's streams. It must not block.
// A front end uses it to arrange a call of LimitHolds.
func (d *Device) OnHold(notify func()) { d.onHold.Store(&notify) }

// NotifyHold calls the function that OnHold has set, if there is one.
func (d *Device) NotifyHold() {
	if notify := d.onHold.Load(); notify != nil {
		(*notify)()
	}
}

// UnlessExiting calls release at once, unless the process is expected to end. It then calls it only if the process does not.
func UnlessExiting(release func()) {
	if wait := untilExit(); wait > 0 {
		time.AfterFunc(wait, func() { UnlessExiting(release) })
		return
	}
	release()
}

// untilExit is positive while the process is expected to end.
func untilExit() time.Duration {
	if by := exitBy.Load(); by != nil {
		return time.Until(*by)
	}
	return 0
}
