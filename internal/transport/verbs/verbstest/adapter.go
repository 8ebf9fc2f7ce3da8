package verbstest

import (
	"fmt"
	"net/netip"
	"os"
	"time"
)

// Adapter is an RDMA adapter with one port. Its counters leave out loopback, which is whatever it sends to itself.
type Adapter struct {
	Name string

	// These never change once the host's constructor has returned.
	fabric      *Fabric
	host        *Host
	network     network
	grhRequired bool
	ip          netip.Addr // of a RoCE port
	lid         uint16
	gids        []gid  // the valid entries, which begin the table
	classTarget string // where its link in class/infiniband leads

	device *device // dead between Reset and Restore
	lastQP uint32

	rail                         int
	down, blackHole, paused      bool
	inlineLimit                  int
	failingResolutions           int
	rate                         int       // in bytes a second, or 0 for no limit
	sendingUntil, receivingUntil time.Time // when each direction of a throttled port is next free

	unflushed []gpuWrite // guarded by the fabric's dma mutex

	sent, received, inlineBytes, relaxedBytes int64
	inFlight, mostInFlight                    int64
	attempts, lastTimeout, lastRetries        int
}

func (a *Adapter) String() string { return fmt.Sprintf("%s of host %d", a.Name, a.host.index) }

// SetUp takes the port down or brings it up, and tells every open context. While the port is down nothing passes,
// not even loopback, and the adapter's own work requests neither complete, time out nor are flushed.
func (a *Adapter) SetUp(up bool) {
	a.fabric.locked(func() {
		if a.down == !up {
			return
		}
		a.down = !up
		a.publishState()
		if a.down {
			a.device.broadcast(cAsyncEvent{element: 1, kind: eventPortError})
			return
		}
		a.device.broadcast(cAsyncEvent{element: 1, kind: eventPortActive})
		for _, q := range a.device.queuePairs {
			q.schedule()
		}
	})
}

// Reset removes the device, as a fatal firmware error does, and tells every open context. Its objects are dead for good:
// posts and creations fail with EIO, and nothing more completes. They can still be destroyed.
func (a *Adapter) Reset() {
	a.fabric.locked(func() {
		if a.device.dead {
			return
		}
		a.device.dead = true
		a.fabric.quiesced(func() { a.unflushed = nil })
		a.host.check(os.Remove(a.classLink()))
		a.device.broadcast(cAsyncEvent{kind: eventDeviceFatal})
	})
}

// Restore brings the adapter back after [Adapter.Reset], as a new ibv_device with the old name and addresses.
func (a *Adapter) Restore() {
	a.fabric.locked(func() {
		if a.device.dead {
			a.device = a.newDevice()
			a.host.check(os.Symlink(a.classTarget, a.classLink()))
		}
	})
}

// BlackHole makes the network drop all packets to and from the port, which stays up and raises no event.
func (a *Adapter) BlackHole(on bool) { a.fabric.locked(func() { a.blackHole = on }) }

// Pause holds back all packets to and from the port, as congestion does. When the pause ends they go through at once,
// unless their queue pair has run out of retries.
func (a *Adapter) Pause(on bool) {
	a.fabric.locked(func() {
		a.paused = on
		if on {
			return
		}
		for _, other := range a.fabric.adapters {
			for _, q := range other.device.queuePairs {
				q.resume()
			}
		}
	})
}

// Throttle limits the payload that passes the port in each direction. Zero lifts the limit.
func (a *Adapter) Throttle(bytesPerSecond int) { a.fabric.locked(func() { a.rate = bytesPerSecond }) }

// FailResolutions makes the next n moves to RTR block for a second and fail with ETIMEDOUT. It spares loopback.
func (a *Adapter) FailResolutions(n int) { a.fabric.locked(func() { a.failingResolutions = n }) }

// LimitInline sets the most inline data that a new queue pair may ask for. The default is 512 bytes.
func (a *Adapter) LimitInline(n int) { a.fabric.locked(func() { a.inlineLimit = n }) }

// SetRail plugs the port into another rail, which matters after [Fabric.IsolateRails].
func (a *Adapter) SetRail(n int) { a.fabric.locked(func() { a.rail = n }) }

// Sent returns the payload bytes that have left the adapter. The adapter that serves a read sends its data.
func (a *Adapter) Sent() int64 { return load(a.fabric, &a.sent) }

// Received returns the payload bytes that have entered the adapter.
func (a *Adapter) Received() int64 { return load(a.fabric, &a.received) }

// InlineBytes returns the part of [Adapter.Sent] that was posted inline.
func (a *Adapter) InlineBytes() int64 { return load(a.fabric, &a.inlineBytes) }

// RelaxedBytes returns the bytes that the adapter has moved into or out of memory regions with relaxed ordering.
func (a *Adapter) RelaxedBytes() int64 { return load(a.fabric, &a.relaxedBytes) }

// MostInFlight returns the peak of the bytes in send requests that had been posted on the adapter and had not finished.
func (a *Adapter) MostInFlight() int64 { return load(a.fabric, &a.mostInFlight) }

// Attempts counts the calls of ibv_create_qp, whether or not they failed.
func (a *Adapter) Attempts() int { return load(a.fabric, &a.attempts) }

// LastTimeout returns the attributes timeout and retry_cnt of the latest move to RTS.
func (a *Adapter) LastTimeout() (timeout, retries int) {
	a.fabric.locked(func() { timeout, retries = a.lastTimeout, a.lastRetries })
	return timeout, retries
}
