package rdma_test

import (
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// shortSilence is a silence limit under which a link's own times are as they are by default.
const shortSilence = 3 * time.Second

// patient has a link wait for a stalled network for longer than any test does, so a failover under it has had another cause.
var patient = []tutti.Option{tutti.WithRDMATimeout(0)}

func TestCongestionIsWaitedOut(t *testing.T) {
	c := newCluster(t, sriov)
	g := c.start(1)
	g.mustBeOn(t, onRails(0, 1))
	c.inTheMiddle(g, func() {
		for _, a := range c.hosts[1].Adapters() {
			a.Pause(true)
			time.AfterFunc(4*time.Second, func() { a.Pause(false) })
		}
	})
	g.mustBeOn(t, onRails(0, 1))
	g.mustNotHaveRetried(t)
}

func TestASlowPathIsKept(t *testing.T) {
	c := newCluster(t, routedRoCE(1))
	g := c.start(1)
	g.mustBeOn(t, onRails(0))
	c.hosts[0].Adapters()[0].Throttle(100 << 10)
	g.send(t, make([]int64, 40_000), make([]int64, 40_000))
	g.mustNotHaveRetried(t)
}

func TestAPortThatGoesDownIsLeftOnItsEventAndTakenAgainWhenItIsBack(t *testing.T) {
	c := newCluster(t, routedRoCE(2))
	g := c.start(2, patient...)
	g.mustBeOn(t, onRails(0))
	// The link is idle, so nothing but the event can tell.
	c.hosts[1].Adapter("mlx5_0").SetUp(false)
	c.await("the link has moved", func() bool { return g.path() == onRails(1) })
	c.inTheMiddle(g, func() { c.hosts[0].Adapter("mlx5_1").SetUp(false) })
	g.mustBeOn(t, onRails(0)) // across rails

	c.inTheMiddle(g, func() { c.hosts[0].Adapter("mlx5_0").SetUp(false) })
	g.mustBeOn(t, "tcp")
	for _, host := range c.hosts {
		for _, a := range host.Adapters() {
			a.SetUp(true)
		}
	}
	g.mustTake(t, onRails(0))
}

func TestAFailoverDoesNotWaitForARailThatCannotResolve(t *testing.T) {
	c := newCluster(t, routedRoCE(4))
	g := c.start(4, patient...)
	g.mustBeOn(t, onRails(0))
	c.hosts[0].Adapter("mlx5_3").FailResolutions(2) // one for each end's dial; a retry would bring this rail in
	c.hosts[1].Adapter("mlx5_0").SetUp(false)
	c.await("the link has moved", func() bool { return g.path() != onRails(0) })
	must(t, g.sum(bounded(t), large)...)
	if path := g.path(); !strings.HasPrefix(path, onRails(1, 2)) || strings.Contains(path, "mlx5_3") {
		t.Error("the link is on", path)
	}
}

func TestADeadPathIsLeftForARailThatWorksLongBeforeItsQueuePairGivesUp(t *testing.T) {
	c := newCluster(t, sriov)
	g := c.start(2, patient...)
	g.mustBeOn(t, onRails(0))
	t.Log("the AllReduce ended after", c.inTheMiddle(g, func() { c.hosts[1].Adapter("mlx5_0").BlackHole(true) }))
	g.mustBeOn(t, onRails(1))
	c.hosts[1].Adapter("mlx5_0").BlackHole(false)
	g.mustTake(t, onRails(0))
}

func TestWhenAllPathsAreDeadTheLinkGoesToTCPAfterTheSilenceLimit(t *testing.T) {
	c := newCluster(t, routedRoCE(1))
	g := c.start(1, tutti.WithSilenceLimit(shortSilence))
	g.mustBeOn(t, onRails(0))
	c.inTheMiddle(g, func() { c.hosts[1].Adapter("mlx5_0").BlackHole(true) })
	g.mustBeOn(t, "tcp")
}

func TestAnAdapterIsClosedWhenItIsResetAndTakenUpAgainAfterwards(t *testing.T) {
	c := newCluster(t, sriov)
	g := c.start(1, patient...)
	src, dst := shareable[int64](t, large), shareable[int64](t, large)
	g.send(t, src, dst)
	adapter := c.hosts[0].Adapter("mlx5_0")
	c.inTheMiddle(g, adapter.Reset)
	g.mustBeOn(t, onRails(1))
	c.await("the old device is closed", func() bool { return c.hosts[0].Open().Contexts == 1 })
	adapter.Restore()
	g.mustTake(t, onRails(0, 1))
	if copies := g.copies(func() { g.send(t, src, dst) }); copies > headersOnly {
		t.Errorf("each byte was copied %.2f times", copies)
	}
}
