package verbstest

import (
	"fmt"
	"syscall"
	"time"
	"unsafe"
)

// request is a send request as the adapter keeps it. The caller may reuse its own structs once the post has returned.
type request struct {
	wr     cSendWR
	parts  []cSGE // without the empty ones, and nil if the data is inline
	inline []byte
	length int
	due    time.Time // when the fabric's delay is over
	moved  int       // bytes so far
}

// localAccess returns the access that the request needs to its local memory.
func (r *request) localAccess() uint32 {
	if r.wr.opcode == opRead {
		return accessLocalWrite
	}
	return 0
}

// refuse records why a post failed. A caller could take the bare error number for a failure of the hardware,
// and recover from its own mistake unnoticed.
func (q *queuePair) refuse(errno syscall.Errno, format string, args ...any) syscall.Errno {
	q.fabric.violate("%v refused a post: %s", q, fmt.Sprintf(format, args...))
	return errno
}

func (q *queuePair) postSend(args arguments) (uintptr, syscall.Errno) {
	for next := args[0]; next != 0; next = at[cSendWR](next).next {
		if errno := q.addSend(at[cSendWR](next)); errno != 0 {
			*at[uintptr](args[1]) = next
			return 0, errno
		}
	}
	return 0, 0
}

func (q *queuePair) addSend(wr *cSendWR) syscall.Errno {
	switch {
	case q.device.dead:
		return syscall.EIO
	case q.state != stateRTS && q.state != stateError:
		return q.refuse(syscall.EINVAL, "it is not ready to send")
	case wr.opcode != opWrite && wr.opcode != opWriteImmediate && wr.opcode != opRead:
		return q.refuse(syscall.EINVAL, "the fake has no opcode %d", wr.opcode)
	case uint32(wr.count) > q.limits.maxSendSGE:
		return q.refuse(syscall.EINVAL, "%d scatter/gather entries are too many", wr.count)
	case q.sendSlots == int(q.limits.maxSends):
		return q.refuse(syscall.ENOMEM, "the send queue is full")
	}
	r := &request{wr: *wr}
	for i := range uintptr(wr.count) {
		if part := *at[cSGE](wr.list + i*unsafe.Sizeof(cSGE{})); part.length > 0 {
			r.parts = append(r.parts, part)
			r.length += int(part.length)
		}
	}
	switch {
	case r.length > maxMessage:
		return q.refuse(syscall.EINVAL, "%d bytes exceed the port's max_msg_sz", r.length)
	case wr.flags&sendInline != 0:
		if errno := q.captureInline(r); errno != 0 {
			return errno
		}
	case q.state == stateRTS && !q.mayAccess(r):
		q.fabric.violate("%v was given local memory that its lkey does not cover or allow", q)
	}
	if q.fabric.delay > 0 && !q.isLoopback() {
		r.due = time.Now().Add(q.fabric.delay)
	}
	q.sends = append(q.sends, r)
	q.sendSlots++
	q.countInFlight(r.length)
	q.schedule()
	return 0
}

// captureInline copies a request's data as the provider does, with the CPU and without regard to lkeys.
func (q *queuePair) captureInline(r *request) syscall.Errno {
	switch {
	case r.wr.opcode == opRead:
		return q.refuse(syscall.EINVAL, "a read cannot be inline")
	case r.length > int(q.limits.maxInline):
		return q.refuse(syscall.ENOMEM, "%d bytes exceed its inline limit of %d", r.length, q.limits.maxInline)
	}
	for _, part := range r.parts {
		if q.host.touchesGPU(part.address, uintptr(part.length)) {
			return q.refuse(syscall.EFAULT, "GPU memory cannot be sent inline")
		}
		r.inline = append(r.inline, bytesAt(part.address, int(part.length))...)
	}
	r.parts = nil
	return 0
}

// mayAccess reports whether all of a request's local memory is registered as it needs to be.
func (q *queuePair) mayAccess(r *request) bool {
	for _, part := range r.parts {
		if q.pd.region(part.lkey, part.address, uintptr(part.length), r.localAccess()) == nil {
			return false
		}
	}
	return true
}

func (q *queuePair) countInFlight(bytes int) {
	if a := q.adapter; !q.isLoopback() {
		a.inFlight += int64(bytes)
		a.mostInFlight = max(a.mostInFlight, a.inFlight)
	}
}

func (q *queuePair) postRecv(args arguments) (uintptr, syscall.Errno) {
	for next := args[0]; next != 0; next = at[cRecvWR](next).next {
		if errno := q.addRecv(at[cRecvWR](next)); errno != 0 {
			*at[uintptr](args[1]) = next
			return 0, errno
		}
	}
	return 0, 0
}

// addRecv ignores the request's buffers, since a write with immediate does not use them.
func (q *queuePair) addRecv(wr *cRecvWR) syscall.Errno {
	switch {
	case q.device.dead:
		return syscall.EIO
	case q.state == stateReset:
		return q.refuse(syscall.EINVAL, "it is in the state RESET")
	case uint32(wr.count) > q.limits.maxRecvSGE:
		return q.refuse(syscall.EINVAL, "%d scatter/gather entries are too many", wr.count)
	case q.recvSlots == int(q.limits.maxRecvs):
		return q.refuse(syscall.ENOMEM, "the receive queue is full")
	}
	q.recvs = append(q.recvs, wr.id)
	q.recvSlots++
	if q.state == stateError {
		q.schedule()
	}
	return 0
}
