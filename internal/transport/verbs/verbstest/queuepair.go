package verbstest

import (
	"fmt"
	"syscall"
	"time"
)

const psnMask = 1<<24 - 1 // PSNs and the numbers of queue pairs have 24 bits

// queuePair is a reliable-connected ibv_qp.
type queuePair struct {
	handle
	c              cQP
	number         uint32
	adapter        *Adapter
	device         *device
	pd             *protectionDomain
	sendCQ, recvCQ *completionQueue
	limits         cQPInitAttr

	scheduled bool        // it is among the fabric's runnable queue pairs
	timer     *time.Timer // schedules it when a wait is over

	*connection
}

// connection is all that the move to RESET clears.
type connection struct {
	state       uint32
	attr        cQPAttr  // its PSNs advance with the traffic
	remote      *Adapter // where the path leads, or nil if no port has that address
	established bool     // a packet has arrived

	sends                []*request // posted and not finished
	recvs                []uint64   // the IDs of the receive requests that have not been used
	sendSlots, recvSlots int        // occupied in each work queue
	unsignaled           int        // send requests that have finished since the last one with a completion

	notBefore time.Time // the first send request waits until then
	timeouts  int       // transmissions in a row that got no answer
	obstacle  string    // why the last of those got none
	rnrNAKs   int       // refusals in a row for lack of a receive request
	allowance int       // bytes for which it has reserved time on throttled ports
}

func (q *queuePair) String() string { return fmt.Sprintf("queue pair %d on %v", q.number, q.adapter) }

func (q *queuePair) isLoopback() bool { return q.remote == q.adapter }

func (pd *protectionDomain) createQP(args arguments) (uintptr, syscall.Errno) {
	attr, d := *at[cQPInitAttr](args[0]), pd.context.device
	a := d.adapter
	a.attempts++
	switch {
	case d.dead:
		return 0, syscall.EIO
	case attr.kind != typeRC || attr.srq != 0 || a.network == elasticFabric:
		return 0, syscall.EOPNOTSUPP
	case max(attr.maxSends, attr.maxRecvs) > maxWR || max(attr.maxSendSGE, attr.maxRecvSGE) > maxSGE:
		return 0, syscall.EINVAL
	case int(attr.maxInline) > a.inlineLimit:
		return 0, syscall.EINVAL
	}
	sendCQ, sendOK := live[*completionQueue](pd.host, attr.sendCQ)
	recvCQ, recvOK := live[*completionQueue](pd.host, attr.recvCQ)
	if !sendOK || !recvOK || sendCQ.context != pd.context || recvCQ.context != pd.context {
		return 0, syscall.EINVAL
	}

	// Every adapter counts from the same number, as real ones do, so a number alone does not identify a queue pair.
	a.lastQP++
	q := &queuePair{
		number: 0x100 + a.lastQP, adapter: a, device: d, pd: pd, sendCQ: sendCQ, recvCQ: recvCQ,
		limits: attr, connection: &connection{},
	}
	q.c = cQP{
		context: pd.c.context, user: attr.user, pd: addressOf(&pd.c),
		sendCQ: attr.sendCQ, recvCQ: attr.recvCQ, number: q.number, kind: typeRC,
	}
	d.queuePairs[q.number] = q
	pd.users++
	sendCQ.users++
	recvCQ.users++
	pd.host.open.QPs++
	return pd.host.publish(q, addressOf(&q.c)), 0
}

// destroy leaves the queue pair's completions in their queues. Some providers remove them, but callers cannot rely on it.
func (q *queuePair) destroy(arguments) (uintptr, syscall.Errno) {
	q.destroyed = true
	delete(q.device.queuePairs, q.number)
	q.reset()
	q.pd.context.retire("ibv_destroy_qp", addressOf(&q.c), func() int { return q.unacked })
	q.pd.users--
	q.sendCQ.users--
	q.recvCQ.users--
	q.host.open.QPs--
	return 0, 0
}

// reset drops all requests without completions. No data moves to or from the queue pair afterwards.
func (q *queuePair) reset() {
	q.fabric.quiesced(func() {
		involved := func(w gpuWrite) bool { return w.source == q || w.destination == q }
		q.adapter.settle(involved)
		if q.remote != nil {
			q.remote.settle(involved)
		}
	})
	for _, r := range q.sends {
		q.countInFlight(-r.length)
	}
	if q.timer != nil {
		q.timer.Stop()
	}
	q.connection = &connection{}
}

// transition returns the attributes that a change of state requires, and those that it allows besides.
func transition(from, to uint32) (required, optional uint32, legal bool) {
	const (
		forInit = maskPkeyIndex | maskPort | maskAccess
		forRTR  = maskPath | maskMTU | maskDestination | maskRecvPSN | maskResponderReads | maskRNRTimer
		forRTS  = maskSendPSN | maskTimeout | maskRetries | maskRNRRetries | maskInitiatorReads
		inRTS   = maskCurrentState | maskAccess | maskRNRTimer
	)
	switch {
	case to == stateReset, to == stateError && from != stateReset:
		return 0, 0, true
	case from == stateReset && to == stateInit:
		return forInit, 0, true
	case from == stateInit && to == stateInit:
		return 0, forInit, true
	case from == stateInit && to == stateRTR:
		return forRTR, maskAccess | maskPkeyIndex, true
	case from == stateRTR && to == stateRTS:
		return forRTS, inRTS, true
	case from == stateRTS && to == stateRTS:
		return 0, inRTS, true
	}
	return 0, 0, false
}

func (q *queuePair) modify(args arguments) (uintptr, syscall.Errno) {
	given, mask := *at[cQPAttr](args[0]), uint32(args[1])
	from, to := q.state, q.state
	if mask&maskState != 0 {
		to = given.state
	}
	attr := merge(q.attr, &given, mask)
	required, optional, legal := transition(from, to)
	switch {
	case q.device.dead:
		return 0, syscall.EIO
	case !legal || mask&required != required || mask&^(required|optional|maskState) != 0:
		return 0, syscall.EINVAL
	case !q.adapter.allows(&attr, mask):
		return 0, syscall.EINVAL
	}

	switch {
	case to == stateReset:
		q.reset()
		attr = cQPAttr{}
	case to == stateError:
		q.fabric.quiesced(q.enterError)
	case to == stateRTR:
		if errno := q.adapter.resolve(&attr.path); errno != 0 {
			return 0, errno
		}
		q.remote = q.adapter.destinationOf(&attr.path)
	case to == stateRTS && from == stateRTR:
		q.adapter.lastTimeout, q.adapter.lastRetries = int(attr.timeout), int(attr.retries)
	}
	q.attr = attr
	q.state = to
	q.c.state = to
	return 0, 0
}

// merge returns attr with those attributes of given that the mask selects.
func merge(attr cQPAttr, given *cQPAttr, mask uint32) cQPAttr {
	take(mask&maskAccess, &attr.access, given.access)
	take(mask&maskPkeyIndex, &attr.pkeyIndex, given.pkeyIndex)
	take(mask&maskPort, &attr.port, given.port)
	take(mask&maskPath, &attr.path, given.path)
	take(mask&maskMTU, &attr.mtu, given.mtu)
	take(mask&maskTimeout, &attr.timeout, given.timeout)
	take(mask&maskRetries, &attr.retries, given.retries)
	take(mask&maskRNRRetries, &attr.rnrRetries, given.rnrRetries)
	take(mask&maskRecvPSN, &attr.recvPSN, given.recvPSN&psnMask)
	take(mask&maskInitiatorReads, &attr.initiatorReads, given.initiatorReads)
	take(mask&maskRNRTimer, &attr.rnrTimer, given.rnrTimer)
	take(mask&maskSendPSN, &attr.sendPSN, given.sendPSN&psnMask)
	take(mask&maskResponderReads, &attr.responderReads, given.responderReads)
	take(mask&maskDestination, &attr.destination, given.destination)
	if attr.path.global == 0 { // the fields of an absent GRH mean nothing
		attr.path = cAHAttr{dlid: attr.path.dlid, serviceLevel: attr.path.serviceLevel, port: attr.path.port}
	}
	return attr
}

func take[T any](selected uint32, field *T, value T) {
	if selected != 0 {
		*field = value
	}
}

// allows reports whether the attributes are in range for this adapter.
func (a *Adapter) allows(attr *cQPAttr, mask uint32) bool {
	switch {
	case mask&maskPort != 0 && attr.port != 1:
		return false
	case mask&maskMTU != 0 && (attr.mtu < mtu256 || attr.mtu > mtu4096):
		return false
	case mask&maskPath != 0 && !a.accepts(&attr.path):
		return false
	}
	return int(attr.pkeyIndex) < a.pkeys() && attr.destination <= psnMask &&
		max(attr.initiatorReads, attr.responderReads) <= maxReads &&
		max(attr.timeout, attr.rnrTimer) <= 31 && max(attr.retries, attr.rnrRetries) <= 7
}
