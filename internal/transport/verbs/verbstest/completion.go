package verbstest

import (
	"sync/atomic"
	"syscall"
	"unsafe"
)

// completionChannel is an ibv_comp_channel.
type completionChannel struct {
	handle
	c       cChannel
	context *deviceContext
	events  *eventQueue[*completionQueue]
	users   int
}

// completionQueue is an ibv_cq. It holds exactly as many entries as were asked for.
type completionQueue struct {
	handle
	c       cCQ
	context *deviceContext
	channel *completionChannel // may be nil
	users   int

	entries   []completion
	overrun   bool
	armed     bool
	selective bool // it is armed only for solicited completions and errors
	notified  int  // completion events that have been read and not acknowledged

	// worthPolling is false while a poll would just return 0, so that such a poll needs no mutex.
	worthPolling atomic.Bool
}

type completion struct {
	cWC
	solicited bool

	// Polling the completion frees this many slots in a work queue. Until then they stay occupied, as on real adapters.
	slots    int
	occupied *int
}

func (c *deviceContext) createChannel(arguments) (uintptr, syscall.Errno) {
	if c.device.dead {
		return 0, syscall.EIO
	}
	events, errno := newEventQueue[*completionQueue](c.fabric)
	if errno != 0 {
		return 0, errno
	}
	channel := &completionChannel{context: c, events: events, c: cChannel{context: addressOf(&c.c), fd: int32(events.fd)}}
	c.children++
	c.host.open.Channels++
	return c.host.publish(channel, addressOf(&channel.c)), 0
}

func (c *completionChannel) destroy(arguments) (uintptr, syscall.Errno) {
	if c.users > 0 {
		return 0, syscall.EBUSY
	}
	c.destroyed = true
	c.events.close()
	c.context.children--
	c.host.open.Channels--
	return 0, 0
}

func (c *completionChannel) getEvent(args arguments) (uintptr, syscall.Errno) {
	cq, errno := c.events.pop()
	if errno != 0 {
		return 0, errno
	}
	cq.notified++
	*at[uintptr](args[0]) = addressOf(&cq.c)
	*at[uintptr](args[1]) = cq.c.user
	return 0, 0
}

// ackCQEvents accepts a queue that is being destroyed, since its destruction waits for this call.
func (h *Host) ackCQEvents(args arguments) (uintptr, syscall.Errno) {
	cq, ok := lookup[*completionQueue](args[0])
	if !ok {
		h.fabric.violate("ibv_ack_cq_events was given %#x, which is no completion queue", args[0])
		return 0, 0
	}
	h.fabric.acknowledge(&cq.notified, int(uint32(args[1])))
	return 0, 0
}

func (c *deviceContext) createCQ(args arguments) (uintptr, syscall.Errno) {
	entries, user, channel, vector := int32(args[0]), args[1], args[2], uint32(args[3])
	switch {
	case c.device.dead:
		return 0, syscall.EIO
	case entries < 1 || entries > maxCQE || vector >= vectors:
		return 0, syscall.EINVAL
	}
	cq := &completionQueue{context: c, c: cCQ{context: addressOf(&c.c), channel: channel, user: user, entries: entries}}
	if channel != 0 {
		var ok bool
		cq.channel, ok = live[*completionChannel](c.host, channel)
		if !ok || cq.channel.context != c {
			return 0, syscall.EINVAL
		}
		cq.channel.users++
	}
	c.children++
	c.host.open.CQs++
	return c.host.publish(cq, addressOf(&cq.c)), 0
}

func (cq *completionQueue) destroy(arguments) (uintptr, syscall.Errno) {
	if cq.users > 0 {
		return 0, syscall.EBUSY
	}
	cq.destroyed = true
	cq.entries = nil
	cq.worthPolling.Store(true)
	if cq.channel != nil {
		cq.channel.events.withdraw(func(other *completionQueue) bool { return other == cq })
	}
	cq.context.retire("ibv_destroy_cq", addressOf(&cq.c), func() int { return cq.unacked + cq.notified })
	if cq.channel != nil {
		cq.channel.users--
	}
	cq.context.children--
	cq.host.open.CQs--
	return 0, 0
}

// arm asks for one event, at the next completion. Completions that are already in the queue raise none.
func (cq *completionQueue) arm(args arguments) (uintptr, syscall.Errno) {
	solicitedOnly := int32(args[0]) != 0
	cq.selective = solicitedOnly && (cq.selective || !cq.armed)
	cq.armed = true
	return 0, 0
}

func (cq *completionQueue) add(entry completion) {
	if cq.overrun {
		return
	}
	cq.worthPolling.Store(true)
	if len(cq.entries) == int(cq.c.entries) {
		cq.overrun = true
		cq.fabric.violate("a completion queue of %d entries overflowed on %v", cq.c.entries, cq.context.device.adapter)
		cq.context.events.push(cAsyncEvent{element: addressOf(&cq.c), kind: eventCQError})
		return
	}
	cq.entries = append(cq.entries, entry)
	if cq.armed && cq.channel != nil && (!cq.selective || entry.solicited || entry.status != statusSuccess) {
		cq.armed = false
		cq.channel.events.push(cq)
	}
}

func (cq *completionQueue) poll(args arguments) (uintptr, syscall.Errno) {
	wanted, into := int(int32(args[0])), args[1]
	if cq.overrun || wanted < 0 {
		return 0, syscall.EIO
	}
	n := min(wanted, len(cq.entries))
	for i, entry := range cq.entries[:n] {
		*at[cWC](into + uintptr(i)*unsafe.Sizeof(cWC{})) = entry.cWC
		*entry.occupied -= entry.slots
	}
	cq.entries = cq.entries[n:]
	cq.worthPolling.Store(len(cq.entries) > 0)
	return uintptr(n), 0
}
