package verbstest

import (
	"syscall"
	"testing"
	"time"
)

func TestMismatchedEndsGetNoAnswer(t *testing.T) {
	dgx := func(f *Fabric) func() *Host { return f.DGX }
	sriov := func(f *Fabric) func() *Host { return f.SRIOV }
	routed := func(f *Fabric) func() *Host { return func() *Host { return f.RoutedRoCE(2) } }
	for name, c := range map[string]struct {
		hosts     func(*Fabric) func() *Host
		spoil     func(f *Fabric, a, b *client)
		violation string
	}{
		"PSN":       {sriov, func(_ *Fabric, a, _ *client) { a.attr.sendPSN = 5 }, "PSN"},
		"MTU":       {sriov, func(_ *Fabric, a, _ *client) { a.attr.mtu = mtu4096 }, "MTU"},
		"QP number": {sriov, func(_ *Fabric, a, _ *client) { a.attr.destination++ }, ""},
		"way back":  {sriov, func(_ *Fabric, _, b *client) { b.attr.destination++ }, ""},
		"LID":       {dgx, func(_ *Fabric, a, _ *client) { a.attr.path.dlid++ }, ""},
		"GID":       {sriov, func(_ *Fabric, a, _ *client) { a.attr.path.dgid[8]++ }, ""},
		"pkey":      {sriov, func(_ *Fabric, a, _ *client) { a.attr.pkeyIndex = 1 }, ""},
		"partition": {sriov, func(f *Fabric, _, _ *client) { f.Partition(1) }, ""},
		"rails":     {sriov, func(f *Fabric, a, _ *client) { f.IsolateRails(); a.adapter.SetRail(1) }, ""},
		"hole":      {sriov, func(_ *Fabric, _, b *client) { b.adapter.BlackHole(true) }, ""},
		"pause":     {sriov, func(_ *Fabric, _, b *client) { b.adapter.Pause(true) }, ""},
		"peer down": {sriov, func(_ *Fabric, _, b *client) { b.adapter.SetUp(false) }, ""},
		"hop limit": {routed, func(_ *Fabric, a, _ *client) { a.attr.path.hopLimit = 1 }, ""},
		"RoCE v1":   {routed, func(_ *Fabric, a, b *client) { a.attr.path.sgidIndex, b.attr.path.sgidIndex = 2, 2 }, ""},
	} {
		t.Run(name, func(t *testing.T) {
			f := NewFabric(t)
			a, b := pair(t, c.hosts(f), "mlx5_0")
			c.spoil(f, a, b)
			a.connect()
			b.connect()
			start := time.Now()
			equal(t, a.do(b.request(opWrite), a.part(8)), statusRetryExceeded)
			equal(t, time.Since(start) >= 8*4096<<10, true)
			equal(t, b.adapter.Received(), 0)
			if c.violation != "" {
				violates(t, f, c.violation)
			}
		})
	}
}

func TestEveryKindOfHostConnects(t *testing.T) {
	f := NewFabric(t)
	f.IsolateRails()
	f.Partition(2)
	for name, hosts := range map[string]func() *Host{
		"mlx5_7": f.DGX, "mlx5_1": f.SRIOV, "mlx5_3": func() *Host { return f.RoutedRoCE(4) }, "mlx5_an0": f.FrontEnd, "mlx5_ib5": f.FrontEnd,
	} {
		a, b := pair(t, hosts, name)
		if a.sysfs("link_layer") == "InfiniBand" {
			a.attr.pkeyIndex, b.attr.pkeyIndex = 2, 2
			equal(t, a.gid(1).String(), "fe80::")
		}
		a.connect()
		b.connect()
		equal(t, a.do(b.request(opWrite), a.part(8)), statusSuccess)
		timeout, retries := a.adapter.LastTimeout()
		equal(t, [2]int{timeout, retries}, [2]int{10, 7})

		self := newClient(t, a.host, name)
		self.adapter.BlackHole(true)
		self.address(self)
		self.connect()
		equal(t, self.do(a.request(opRead)), statusSuccess)
		equal(t, self.do(self.request(opRead), self.part(8)), statusSuccess)
		equal(t, self.adapter.Sent(), 8)
	}
}

func TestRoutedAddressesMislead(t *testing.T) {
	f := NewFabric(t)
	first, second := f.RoutedRoCE(2), f.RoutedRoCE(2)
	block, _ := openDevice(t, first, "mlx5_0").gid(3).Unmap().Prefix(24)
	equal(t, block.Contains(openDevice(t, second, "mlx5_0").gid(3).Unmap()), false)
	equal(t, block.Contains(openDevice(t, second, "mlx5_1").gid(3).Unmap()), true)
	equal(t, first.Sysfs.Read().Adapters[1].NUMANode, 1)
}

func TestResolutionBlocksAndFails(t *testing.T) {
	for name, spoil := range map[string]func(f *Fabric, a, b *client){
		"neighbour":  func(_ *Fabric, a, _ *client) { a.adapter.FailResolutions(1) },
		"rails":      func(f *Fabric, a, _ *client) { f.IsolateRails(); a.adapter.SetRail(1) },
		"link-local": func(_ *Fabric, a, b *client) { a.attr.path.sgidIndex, a.attr.path.dgid = 1, b.gid(1).As16() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := NewFabric(t)
			a, b := pair(t, func() *Host { return f.RoutedRoCE(1) }, "mlx5_0")
			a.move(0, stateInit, initMask)
			a.attr.path.global = 0
			a.move(syscall.EINVAL, stateRTR, rtrMask)
			a.address(b)
			spoil(f, a, b)
			start := time.Now()
			a.move(syscall.ETIMEDOUT, stateRTR, rtrMask)
			equal(t, time.Since(start) >= time.Second, true)
			a.adapter.SetRail(0)
			a.address(b)
			a.move(0, stateRTR, rtrMask)
		})
	}
}

func TestAnEarlyPacketWaitsForItsRetransmission(t *testing.T) {
	a, b := pair(t, NewFabric(t).SRIOV, "mlx5_0")
	a.attr.timeout = 17
	a.connect()
	start := time.Now()
	equal(t, a.post(b.request(opWrite)), 0)
	a.staysQuiet()
	b.move(0, stateInit, initMask)
	b.move(0, stateRTR, rtrMask)
	equal(t, a.next().status, statusSuccess)
	equal(t, time.Since(start) >= 4096<<17, true)
	equal(t, b.event(), cAsyncEvent{b.qp, eventEstablished})
}

func TestDelaysOverlapAndThrottlesPace(t *testing.T) {
	const delay = 100 * time.Millisecond
	f, a, b := connected(t)
	f.SetDelay(delay)
	start := time.Now()
	wr := b.request(opWrite)
	for wr.id = range uint64(depth) {
		equal(t, a.post(wr), 0)
	}
	for id := range uint64(depth) {
		equal(t, a.next().id, id)
	}
	equal(t, time.Since(start) >= delay && time.Since(start) < depth*delay, true)

	f.SetDelay(0)
	b.adapter.Throttle(10 * bufferSize)
	start = time.Now()
	equal(t, a.do(wr, a.part(bufferSize)), statusSuccess)
	equal(t, time.Since(start) >= 90*time.Millisecond, true)
}

func TestNothingCompletesOnAPortThatIsDown(t *testing.T) {
	_, a, b := connected(t)
	a.adapter.SetUp(false)
	equal(t, a.event(), cAsyncEvent{1, eventPortError})
	equal(t, a.sysfs("state"), "1: DOWN")
	equal(t, a.port().state, portDown)
	equal(t, a.post(b.request(opWrite)), 0)
	a.staysQuiet()
	a.adapter.SetUp(true)
	equal(t, a.event(), cAsyncEvent{1, eventPortActive})
	equal(t, a.sysfs("state"), "4: ACTIVE")
	equal(t, a.next().status, statusSuccess)
}

func TestAResetKillsOldObjects(t *testing.T) {
	_, a, b := connected(t)
	a.adapter.Reset()
	equal(t, a.event().kind, eventDeviceFatal)
	equal(t, a.sysfs("state"), "")
	equal(t, openDevice(t, a.host, "mlx5_0").context, 0)
	a.adapter.Restore()
	equal(t, a.post(b.request(opWrite)), syscall.EIO)
	a.createQP(syscall.EIO, 0)
	equal(t, b.do(a.request(opWrite)), statusRetryExceeded)
	a.close()

	a = newClient(t, a.host, "mlx5_0")
	b.move(0, stateReset, maskState)
	a.address(b)
	b.address(a)
	a.connect()
	b.connect()
	equal(t, b.do(a.request(opWrite)), statusSuccess)
}
