package verbstest

import (
	"runtime/debug"
	"time"
)

const (
	stepsPerTurn = 4 // a long request must not hold up the other queue pairs
	endlessRNR   = 7 // this value of rnr_retry means for ever
	congestion   = "a port is paused"
)

// run is the fabric's goroutine. It gives the runnable queue pairs a turn each, until the fabric is closed.
func (f *Fabric) run() {
	debug.SetPanicOnFault(true)
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.closed {
		if len(f.runnable) == 0 {
			f.busy.Store(false)
			f.wake.Wait()
			continue
		}
		q := f.runnable[0]
		f.runnable = f.runnable[1:]
		q.scheduled = false
		q.takeTurn()
	}
	f.busy.Store(false)
}

func (q *queuePair) takeTurn() {
	for range stepsPerTurn {
		if !q.step() {
			return
		}
	}
	q.schedule()
}

func (q *queuePair) schedule() {
	if f := q.fabric; !q.scheduled && !f.closed {
		q.scheduled = true
		f.runnable = append(f.runnable, q)
		f.busy.Store(true)
		f.wake.Signal()
	}
}

// waitsUntil reports whether a time is still to come. If so, the queue pair will be scheduled then.
func (q *queuePair) waitsUntil(t time.Time) bool {
	if t.IsZero() {
		return false
	}
	wait := time.Until(t)
	switch {
	case wait <= 0:
		return false
	case q.timer == nil:
		q.timer = time.AfterFunc(wait, func() { q.fabric.locked(q.schedule) })
	default:
		q.timer.Reset(wait)
	}
	return true
}

// step advances the first send request, and reports whether another step may follow at once. Since a step
// may release the mutex to move data, each one checks the whole request again.
func (q *queuePair) step() bool {
	switch {
	case q.device.dead || q.adapter.down:
		return false
	case q.state == stateError:
		q.flush()
		return false
	case len(q.sends) == 0 || q.waitsUntil(q.sends[0].due) || q.waitsUntil(q.notBefore):
		return false
	}
	q.notBefore = time.Time{}
	r := q.sends[0]
	switch {
	case q.timeouts > int(q.attr.retries):
		q.fail(statusRetryExceeded, q.obstacle)
		return true
	case !q.mayAccess(r):
		q.fail(statusLocalProtection, "the local memory is not registered for this access")
		return true
	}

	peer, obstacle := q.responder()
	if peer != nil && !q.isLoopback() && (q.adapter.paused || peer.adapter.paused) {
		obstacle = congestion
	}
	q.obstacle = obstacle
	if obstacle != "" {
		q.awaitTimeout()
		return true
	}
	q.timeouts = 0
	remote, admitted := peer.admit(q, r)
	switch {
	case !admitted:
	case r.moved < r.length:
		q.transfer(r, peer, remote)
	case r.wr.opcode == opWriteImmediate && len(peer.recvs) == 0:
		q.awaitReceiver(peer)
	default:
		q.succeed(r, peer)
	}
	return true
}

// awaitTimeout starts the retransmission timer. With a timeout of 0 that timer never expires.
func (q *queuePair) awaitTimeout() {
	wait := 4096 * time.Nanosecond << q.attr.timeout
	if q.attr.timeout == 0 {
		wait = 1000 * time.Hour
	}
	q.timeouts++
	q.notBefore = time.Now().Add(wait)
}

// resume lets through a request that a pause has held back, if both ports are now free and its last timer has not expired.
func (q *queuePair) resume() {
	if q.obstacle != congestion || q.adapter.paused || q.remote.paused {
		return
	}
	if q.timeouts <= int(q.attr.retries) || time.Now().Before(q.notBefore) {
		q.timeouts = 0
		q.notBefore = time.Time{}
		q.schedule()
	}
}

// awaitReceiver handles an RNR NAK.
func (q *queuePair) awaitReceiver(peer *queuePair) {
	q.rnrNAKs++
	if q.attr.rnrRetries != endlessRNR && q.rnrNAKs > int(q.attr.rnrRetries) {
		q.fail(statusRNRExceeded, "the peer has no receive request")
		return
	}
	q.notBefore = time.Now().Add(rnrDelay(peer.attr.rnrTimer))
}

// rnrDelay decodes min_rnr_timer. The delay doubles with every second code, and 0 comes after 31.
func rnrDelay(code uint8) time.Duration {
	switch {
	case code == 0:
		return 10 * time.Microsecond << 16
	case code == 1 || code%2 == 0:
		return 10 * time.Microsecond << (code / 2)
	}
	return 15 * time.Microsecond << (code / 2)
}

// admit makes the responder's checks of a request, and returns the region that it names. An empty request names none.
// If a check fails, both queue pairs enter the error state.
func (q *queuePair) admit(requester *queuePair, r *request) (region *memoryRegion, admitted bool) {
	if q.state == stateRTR && !q.established {
		q.raise(eventEstablished)
	}
	q.established = true
	reject := func(status, event uint32, reason string) (*memoryRegion, bool) {
		requester.fail(status, reason)
		q.raise(event)
		q.enterError()
		return nil, false
	}
	access := uint32(accessRemoteWrite)
	if r.wr.opcode == opRead {
		access = accessRemoteRead
		if reads := requester.attr.initiatorReads; reads == 0 || reads > q.attr.responderReads {
			q.fabric.violate("%v reads with max_rd_atomic %d from a peer with max_dest_rd_atomic %d", requester, reads, q.attr.responderReads)
			return reject(statusInvalidRequest, eventQPRequest, "the peer has too few resources for reads")
		}
	}
	if q.attr.access&access == 0 {
		return reject(statusInvalidRequest, eventQPRequest, "the peer's queue pair does not allow this access")
	}
	if r.length == 0 {
		return nil, true
	}
	region = q.pd.region(r.wr.rkey, r.wr.remote, uintptr(r.length), access)
	if region == nil {
		return reject(statusRemoteAccess, eventQPAccess, "the remote memory is not registered for this access")
	}
	return region, true
}

func (q *queuePair) raise(kind uint32) {
	q.pd.context.events.push(cAsyncEvent{element: addressOf(&q.c), kind: kind})
}

// succeed finishes the first send request, whose data has all arrived.
func (q *queuePair) succeed(r *request, peer *queuePair) {
	mtu := 128 << q.attr.mtu
	packets := max(1, (r.length+mtu-1)/mtu)
	q.attr.sendPSN = (q.attr.sendPSN + uint32(packets)) & psnMask
	peer.attr.recvPSN = q.attr.sendPSN
	q.rnrNAKs = 0
	if r.wr.opcode == opWriteImmediate {
		wc := cWC{opcode: completedImmediate, length: uint32(r.length), immediate: r.wr.immediate, flags: withImmediate}
		peer.finishRecv(wc, r.wr.flags&sendSolicited != 0)
	}
	q.finishSend(statusSuccess)
}

// fail finishes the first send request with an error.
func (q *queuePair) fail(status uint32, reason string) {
	q.fabric.note("%v failed with status %d: %s", q, status, reason)
	q.finishSend(status)
	q.enterError()
}

func (q *queuePair) enterError() {
	q.state = stateError
	q.schedule()
}

func (q *queuePair) flush() {
	for len(q.sends) > 0 {
		q.finishSend(statusFlushed)
	}
	for len(q.recvs) > 0 {
		q.finishRecv(cWC{status: statusFlushed}, false)
	}
}

// finishSend removes the first send request. An error gives a completion even if the request is unsignaled,
// and that completion has no valid opcode or length.
func (q *queuePair) finishSend(status uint32) {
	r := q.sends[0]
	q.sends[0] = nil
	q.sends = q.sends[1:]
	q.countInFlight(-r.length)
	wc := cWC{id: r.wr.id, status: status, qp: q.number}
	switch {
	case status != statusSuccess:
	case r.wr.flags&sendSignaled == 0 && q.limits.signalAll == 0:
		q.unsignaled++
		return
	case r.wr.opcode == opRead:
		wc.opcode = completedRead
		wc.length = uint32(r.length)
	default:
		wc.opcode = completedWrite
	}
	q.sendCQ.add(completion{cWC: wc, slots: q.unsignaled + 1, occupied: &q.sendSlots})
	q.unsignaled = 0
}

func (q *queuePair) finishRecv(wc cWC, solicited bool) {
	wc.id = q.recvs[0]
	wc.qp = q.number
	q.recvs = q.recvs[1:]
	q.recvCQ.add(completion{cWC: wc, solicited: solicited, slots: 1, occupied: &q.recvSlots})
}
