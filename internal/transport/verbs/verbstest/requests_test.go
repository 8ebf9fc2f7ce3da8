package verbstest

import (
	"bytes"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestWritesAndReadsMoveDataAndAreCounted(t *testing.T) {
	f, a, b := connected(t, func(a, _ *client) { a.attr.path.trafficClass, a.attr.path.serviceLevel = 106, 3 })
	_, _ = rand.NewChaCha8([32]byte{}).Read(a.buffer)
	rest := cSGE{a.mr.address + 100, bufferSize - 100, a.mr.lkey}
	equal(t, a.do(b.request(opWrite), a.part(100), rest), statusSuccess)
	equal(t, bytes.Equal(a.buffer, b.buffer), true)
	copy(b.buffer, "hello")
	equal(t, a.post(b.request(opRead), a.part(5)), 0)
	equal(t, a.next(), cWC{opcode: completedRead, length: 5, qp: at[cQP](a.qp).number})
	equal(t, string(a.buffer[:5]), "hello")

	equal(t, [3]int64{a.adapter.Sent(), a.adapter.Received(), a.adapter.MostInFlight()}, [3]int64{bufferSize, 5, bufferSize})
	equal(t, [2]int64{f.BytesByTrafficClass()[106], f.BytesByServiceLevel()[3]}, [2]int64{bufferSize, bufferSize})
	equal(t, a.host.Open(), Objects{1, 1, 1, 1, 1, 1})
	equal(t, a.host.RegisteredBytes(), bufferSize)
	a.close()
	equal(t, a.host.Open(), Objects{})
	equal(t, a.host.RegisteredBytes(), 0)
}

func TestOnlyInlineDataIsCapturedAtThePost(t *testing.T) {
	_, a, b := connected(t, patient)
	a.adapter.Pause(true)
	inline, plain := b.request(opWrite), b.request(opWrite)
	inline.flags = sendInline
	plain.remote++
	a.buffer[0] = 1
	equal(t, a.post(inline, cSGE{address: a.mr.address, length: 1}), 0)
	equal(t, a.post(plain, a.part(1)), 0)
	a.staysQuiet()
	a.buffer[0] = 2
	a.adapter.Pause(false)
	equal(t, a.next().status, statusSuccess)
	equal(t, [2]byte(b.buffer), [2]byte{1, 2})
	equal(t, a.adapter.InlineBytes(), 1)
}

func TestAnImmediateWaitsForAReceiveRequest(t *testing.T) {
	_, a, b := connected(t, func(_, b *client) { b.attr.rnrRetries = 2 })
	empty := cSendWR{opcode: opWriteImmediate, flags: sendSignaled, immediate: 42}
	equal(t, a.post(empty), 0)
	a.staysQuiet()
	equal(t, b.postRecv(7), 0)
	equal(t, b.next(), cWC{id: 7, opcode: completedImmediate, immediate: 42, qp: at[cQP](b.qp).number, flags: withImmediate})
	equal(t, a.next().status, statusSuccess)
	equal(t, b.do(empty), statusRNRExceeded)
	equal(t, [3]time.Duration{rnrDelay(0), rnrDelay(12), rnrDelay(31)}, [3]time.Duration{655360e3, 640e3, 491520e3})
}

func TestBadAccessFailsAndFlushes(t *testing.T) {
	register := func(c *client, pd, access uintptr) *cMR {
		return at[cMR](c.expect(0, "ibv_reg_mr", pd, c.mr.address, bufferSize, access))
	}
	for name, c := range map[string]struct {
		status uint32
		spoil  func(a, b *client, wr *cSendWR, part *cSGE)
	}{
		"rkey as lkey": {statusLocalProtection, func(a, _ *client, _ *cSendWR, p *cSGE) { p.lkey = a.mr.rkey }},
		"local bounds": {statusLocalProtection, func(_, _ *client, _ *cSendWR, p *cSGE) { p.address-- }},
		"no local write": {statusLocalProtection, func(a, _ *client, wr *cSendWR, p *cSGE) {
			wr.opcode, p.lkey = opRead, register(a, a.pd, 0).lkey
		}},
		"lkey as rkey":    {statusRemoteAccess, func(_, b *client, wr *cSendWR, _ *cSGE) { wr.rkey = b.mr.lkey }},
		"remote bounds":   {statusRemoteAccess, func(_, _ *client, wr *cSendWR, _ *cSGE) { wr.remote += bufferSize - 7 }},
		"no remote write": {statusRemoteAccess, func(_, b *client, wr *cSendWR, _ *cSGE) { wr.rkey = register(b, b.pd, accessRemoteRead).rkey }},
		"deregistered":    {statusRemoteAccess, func(_, b *client, _ *cSendWR, _ *cSGE) { b.expect(0, "ibv_dereg_mr", addressOf(b.mr)) }},
		"other PD": {statusRemoteAccess, func(_, b *client, wr *cSendWR, _ *cSGE) {
			wr.rkey = register(b, b.expect(0, "ibv_alloc_pd", b.context), allAccess).rkey
		}},
		"QP access": {statusInvalidRequest, func(_, b *client, _ *cSendWR, _ *cSGE) {
			b.attr.access = accessRemoteRead
			b.move(0, stateRTS, maskAccess)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f, a, b := connected(t)
			wr, part := b.request(opWrite), a.part(8)
			wr.flags = 0
			c.spoil(a, b, &wr, &part)
			equal(t, a.postRecv(1), 0)
			equal(t, a.do(wr, part), c.status)
			equal(t, a.next().status, statusFlushed)
			equal(t, a.do(b.request(opWrite)), statusFlushed)
			if c.status == statusLocalProtection {
				violates(t, f, "lkey")
			} else {
				equal(t, b.event().element, b.qp)
				equal(t, b.do(a.request(opWrite)), statusFlushed)
			}
		})
	}
}

func TestReadsNeedResourcesAtTheResponder(t *testing.T) {
	f, a, b := connected(t, func(_, b *client) { b.attr.responderReads = 1 })
	equal(t, a.do(b.request(opRead), a.part(1)), statusInvalidRequest)
	violates(t, f, "max_dest_rd_atomic")
}

func TestStateMachine(t *testing.T) {
	f := NewFabric(t)
	a, b := pair(t, f.SRIOV, "mlx5_0")
	equal(t, a.postRecv(0), syscall.EINVAL)
	a.move(syscall.EINVAL, stateRTR, rtrMask)
	a.move(syscall.EINVAL, stateInit, initMask&^maskPkeyIndex)
	a.move(syscall.EINVAL, stateInit, initMask|maskTimeout)
	a.move(0, stateInit, initMask)
	good := a.attr
	for _, spoil := range []func(){
		func() { a.attr.path.global = 0 }, func() { a.attr.path.sgidIndex = 3 }, func() { a.attr.path.port = 0 },
		func() { a.attr.responderReads = maxReads + 1 }, func() { a.attr.mtu = 0 },
	} {
		spoil()
		a.move(syscall.EINVAL, stateRTR, rtrMask)
		a.attr = good
	}
	a.move(0, stateRTR, rtrMask)
	equal(t, a.post(b.request(opWrite)), syscall.EINVAL)
	violates(t, f, "refused a post")
	equal(t, a.postRecv(0), 0)
	a.move(0, stateError, maskState)
	equal(t, a.next().status, statusFlushed)
	a.move(0, stateReset, maskState)
	a.connect()
	b.connect()
	equal(t, a.do(b.request(opWrite)), statusSuccess)
}

func TestQueuesOverflow(t *testing.T) {
	f, a, b := connected(t)
	wr := b.request(opWriteImmediate)
	for i := range depth {
		equal(t, b.postRecv(0), 0)
		wr.flags = uint32(i/(depth-1)) * sendSignaled
		equal(t, a.post(wr, a.part(1)), 0)
	}
	eventually(t, func() bool { return a.adapter.Sent() == depth })
	equal(t, a.post(wr), syscall.ENOMEM) // the slots are occupied until a completion is polled
	equal(t, b.postRecv(0), syscall.ENOMEM)
	violates(t, f, "queue is full")
	a.next()
	wr.flags = sendInline
	equal(t, a.post(wr, a.part(65)), syscall.ENOMEM)
	violates(t, f, "inline limit")

	equal(t, b.post(a.request(opWrite)), 0)
	eventually(t, func() bool { return readable(at[cContext](b.context).asyncFD) })
	equal(t, b.event(), cAsyncEvent{b.cq, eventCQError})
	_, n := b.poll()
	equal(t, n, -1)
	violates(t, f, "overflowed")
}

func TestCompletionEventsAreOneShotAndMustBeAcknowledged(t *testing.T) {
	f, a, b := connected(t)
	fd := at[cChannel](a.channel).fd
	get := func(want syscall.Errno) (cq uintptr) {
		var user uintptr
		a.expect(want, "ibv_get_cq_event", a.channel, uintptr(unsafe.Pointer(&cq)), uintptr(unsafe.Pointer(&user)))
		return cq
	}
	a.do(b.request(opWrite))
	equal(t, readable(fd), false)
	equal(t, a.invoke(at[cContext](a.context).reqNotifyCQ, a.cq, 0), 0)
	a.do(b.request(opWrite))
	a.do(b.request(opWrite))
	equal(t, readable(fd), true)
	equal(t, get(0), a.cq)
	equal(t, readable(fd), false)
	get(syscall.EAGAIN)

	a.expect(0, "ibv_destroy_qp", a.qp)
	start := time.Now()
	time.AfterFunc(20*time.Millisecond, func() { _, _ = a.call("ibv_ack_cq_events", a.cq, 1) })
	a.expect(0, "ibv_destroy_cq", a.cq)
	equal(t, time.Since(start) >= 20*time.Millisecond, true)
	a.expect(0, "ibv_ack_cq_events", a.cq, 1)
	violates(t, f, "more events")
}

func TestAnUnacknowledgedAsynchronousEventBlocksDestruction(t *testing.T) {
	for _, acknowledge := range []bool{true, false} {
		f, a, b := connected(t)
		f.locked(func() { f.ackLimit = time.Millisecond })
		equal(t, a.do(cSendWR{}, a.part(1)), statusRemoteAccess)
		event := b.event()
		if acknowledge {
			b.expect(0, "ibv_ack_async_event", uintptr(unsafe.Pointer(&event)))
		}
		b.close()
		if !acknowledge {
			violates(t, f, "hangs")
		}
	}
}

func TestObjectsInUseCannotBeDestroyed(t *testing.T) {
	f, a, _ := connected(t)
	a.expect(syscall.EBUSY, "ibv_destroy_cq", a.cq)
	a.expect(syscall.EBUSY, "ibv_destroy_comp_channel", a.channel)
	a.expect(syscall.EBUSY, "ibv_dealloc_pd", a.pd)
	a.expect(syscall.EBUSY, "ibv_close_device", a.context)
	violates(t, f, "closed before")
	a.close()
	a.expect(syscall.EINVAL, "ibv_destroy_qp", a.qp)
	a.poll()
	violates(t, f, "after its destruction")
}

func TestNothingMovesAfterDestruction(t *testing.T) {
	for _, destroy := range []func(a, b *client){
		func(a, _ *client) { a.expect(0, "ibv_destroy_qp", a.qp) },
		func(_, b *client) { b.expect(0, "ibv_destroy_qp", b.qp) },
		func(a, _ *client) { a.expect(0, "ibv_dereg_mr", addressOf(a.mr)) },
		func(_, b *client) { b.expect(0, "ibv_dereg_mr", addressOf(b.mr)) },
	} {
		_, a, b := connected(t)
		a.adapter.Throttle(10 * bufferSize)
		equal(t, a.post(b.request(opWrite), a.part(bufferSize)), 0)
		eventually(t, func() bool { return a.adapter.Sent() > 0 })
		destroy(a, b)
		copy(b.buffer, bytes.Repeat([]byte{1}, bufferSize))
		time.Sleep(20 * time.Millisecond)
		equal(t, bytes.IndexByte(b.buffer, 0), -1)
	}
}

func TestRegisteredMemoryMustStayAccessible(t *testing.T) {
	f, a, b := connected(t)
	page, err := unix.Mmap(-1, 0, int(pageSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	equal(t, err, nil)
	defer func() { equal(t, unix.Munmap(page), nil) }()
	a.expect(syscall.EFAULT, "ibv_reg_mr", a.pd, gpuAddress, pageSize, 0)
	a.expect(syscall.EINVAL, "ibv_reg_mr", a.pd, addressOf(&page[0]), pageSize, accessRemoteWrite)
	mr := at[cMR](a.expect(0, "ibv_reg_mr", a.pd, addressOf(&page[0]), pageSize, 0))
	equal(t, unix.Mprotect(page, unix.PROT_NONE), nil)
	a.do(b.request(opWrite), cSGE{mr.address, 8, mr.lkey})
	violates(t, f, "while it was registered")
}

func TestOnlyIOVA2HonoursRelaxedOrdering(t *testing.T) {
	_, a, b := connected(t)
	plain := at[cMR](a.expect(0, "ibv_reg_mr", a.pd, a.mr.address, 8, accessRelaxed))
	relaxed := at[cMR](a.expect(0, "ibv_reg_mr_iova2", a.pd, a.mr.address, 8, a.mr.address+pageSize, accessRelaxed))
	equal(t, a.do(b.request(opWrite), cSGE{a.mr.address, 3, plain.lkey}, cSGE{a.mr.address + pageSize, 5, relaxed.lkey}), statusSuccess)
	equal(t, a.adapter.RelaxedBytes(), 5)
}
