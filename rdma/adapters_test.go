package rdma_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/rdmahost"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
)

func TestEightRanksOnEachHostShareEightAdaptersEquallyAndSevenWhenOneIsDown(t *testing.T) {
	c := newCluster(t, dgx)
	g := c.start(8)
	for _, host := range c.hosts {
		mustShareEqually(t, host.Adapters(), func() { must(t, g.sum(bounded(t), large)...) })
	}
	var rails []string
	for _, comm := range g[:8] {
		rails = append(rails, comm.Links()[0].Rails...)
	}
	if len(rails) != 8 || len(slices.Compact(slices.Sorted(slices.Values(rails)))) != 8 {
		t.Errorf("the ranks of a host are on %v", rails)
	}

	c.inTheMiddle(g, func() { c.hosts[1].Adapter("mlx5_3").SetUp(false) })
	for _, host := range c.hosts {
		mustShareEqually(t, slices.Delete(host.Adapters(), 3, 4), func() { must(t, g.sum(bounded(t), large)...) })
	}
}

func TestAJobThatStartsWithAnAdapterDownSharesTheRestEqually(t *testing.T) {
	c := newCluster(t, dgx)
	c.hosts[0].Adapter("mlx5_5").SetUp(false)
	g := c.start(8)
	mustShareEqually(t, slices.Delete(c.hosts[1].Adapters(), 5, 6), func() { must(t, g.sum(bounded(t), large)...) })
}

func TestALoneRankStripesOverTheFastAdaptersAndLeavesOutTheFrontEnd(t *testing.T) {
	c := newCluster(t, frontEnd)
	g := c.start(1)
	mustShareEqually(t, c.hosts[0].Adapters()[:8], func() { must(t, g.sum(bounded(t), 4*large)...) })
	if sent := c.hosts[0].Adapter("mlx5_an0").Sent(); sent > 0 {
		t.Errorf("the front end sent %d bytes", sent)
	}
}

func TestTheFrontEndServesWhenNothingElseDoes(t *testing.T) {
	c := newCluster(t, frontEnd)
	for _, a := range c.hosts[1].Adapters()[:8] {
		a.SetUp(false)
	}
	c.start(1).mustBeOn(t, "rdma mlx5_an0:1")
}

func TestMegabytesAreInFlightOnALinkAmongManyAndMemoryStaysBounded(t *testing.T) {
	c := newCluster(t, dgx)
	g := c.start(8)
	c.SetDelay(20 * time.Millisecond)
	pair := group{g[0], g[8]}
	ops := []tutti.Op{tutti.Send(make([]int64, 2*large), 8, 0), tutti.Recv(make([]int64, 2*large), 0, 0)}
	must(t, pair.each(func(i int, comm *tutti.Comm) error { return comm.Do(bounded(t), ops[i]) })...)
	var most int64
	for _, a := range slices.Concat(c.hosts[0].Adapters(), c.hosts[1].Adapters()) {
		most = max(most, a.MostInFlight())
	}
	if most < 2<<20 {
		t.Errorf("at most %d KiB were in flight", most>>10)
	}

	c.SetDelay(0)
	must(t, g.each(func(_ int, comm *tutti.Comm) error {
		return comm.Do(bounded(t), tutti.AllToAll(make([]byte, 16<<18), make([]byte, 16<<18)))
	})...)
	// Each rank now has a link on every rail. Each adapter pins the rank's slots, but they are the same pages.
	perAdapter := c.hosts[0].RegisteredBytes() / 8 / 8
	t.Logf("%d KiB were in flight, and a rank has pinned %d KiB with each adapter", most>>10, perAdapter>>10)
	if perAdapter > 10<<20 {
		t.Error("that is more than is promised")
	}
}

func TestRegisteredBuffersAreNotCopied(t *testing.T) {
	g := newCluster(t, sriov).start(1)
	g.mustNotCopyShareableBuffers(t)

	// A reduction receives into its scratch space, and reduces from there.
	buffers := [][]int64{shareable[int64](t, large), shareable[int64](t, large)}
	copies := g.copies(func() {
		must(t, g.each(func(rank int, c *tutti.Comm) error {
			copy(buffers[rank], values(large, func(i int) int64 { return int64(i + rank) }))
			return c.Do(bounded(t), tutti.AllReduce(buffers[rank], buffers[rank], tutti.Sum))
		})...)
	})
	want := values(large, func(i int) int64 { return int64(2*i + 1) })
	if copies > headersOnly || !slices.Equal(buffers[0], want) || !slices.Equal(buffers[1], want) {
		t.Errorf("each byte was copied %.2f times, or the sum is wrong", copies)
	}
}

func TestOrdinaryBuffersCrossTheNetworkFromTheStagingSlotsWithNoFurtherCopy(t *testing.T) {
	g := newCluster(t, sriov).start(2, tutti.WithAlgorithm("slices"))
	if copies := g.copies(func() { must(t, g.sum(bounded(t), large)...) }); copies > headersOnly {
		t.Errorf("each byte was copied %.2f times", copies)
	}
}

func TestUnderAMemlockLimitLittleIsPinnedAndAllIsCopied(t *testing.T) {
	c := newCluster(t, routedRoCE(1))
	rdmahost.LimitMemlock(c.systems[0])
	g := c.start(1)
	copies := g.copies(func() { g.send(t, shareable[int64](t, large), shareable[int64](t, large)) })
	if pinned := c.hosts[0].RegisteredBytes(); copies < 1 || copies > 1+headersOnly || pinned > 3<<20 {
		t.Errorf("each byte was copied %.2f times, and %d KiB are pinned", copies, pinned>>10)
	}
}

// Whichever end gives up, no adapter may touch its buffer afterwards.
func TestBuffersComeBackFromTheAdaptersAfterAFailure(t *testing.T) {
	for quitter, name := range []string{"the sender gives up", "the receiver gives up"} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, sriov)
			g := c.start(1)
			buffers := [][]int64{shareable[int64](t, large), shareable[int64](t, large)}
			g.send(t, buffers[0], buffers[1])
			clear(buffers[1])
			adapters := slices.Concat(c.hosts[0].Adapters(), c.hosts[1].Adapters())
			for _, a := range adapters {
				a.Throttle(1 << 20)
			}
			before := adapters[0].Sent()
			contexts := []context.Context{bounded(t), bounded(t)}
			var cancel context.CancelFunc
			contexts[quitter], cancel = context.WithCancel(contexts[quitter])
			requests := []*tutti.Request{g[0].Start(contexts[0], tutti.Send(buffers[0], 1, 0)), g[1].Start(contexts[1], tutti.Recv(buffers[1], 0, 0))}
			c.await("the first read has landed", func() bool { return adapters[0].Sent() > before+100<<10 })
			cancel()
			if err := requests[quitter].Wait(bounded(t)); !errors.Is(err, context.Canceled) {
				t.Fatal("got", err)
			}

			const reused = -7
			copy(buffers[quitter], slices.Repeat([]int64{reused}, large))
			for _, a := range adapters {
				a.Throttle(0)
			}
			if requests[1-quitter].Wait(bounded(t)) == nil {
				t.Error("the other end succeeded")
			}
			c.await("no adapter has work left", func() bool { return c.hosts[quitter].Open().QPs == 0 })
			if slices.ContainsFunc(buffers[1], func(v int64) bool { return (v == reused) == (quitter == 0) }) {
				t.Error("an adapter used the buffer after it had come back")
			}
		})
	}
}

func TestRelaxedOrderingIsAskedForWhereTheLibraryHasIt(t *testing.T) {
	c := newCluster(t, sriov)
	c.hosts[1].Hide("ibv_reg_mr_iova2")
	c.start(1).mustBeOn(t, onRails(0, 1))
	if a := c.hosts[0].Adapters()[0]; a.RelaxedBytes() < a.Sent() {
		t.Errorf("only %d of %d bytes had relaxed ordering", a.RelaxedBytes(), a.Sent())
	}
}

func TestSmallFramesAreInlineOnAnAdapterThatTakesLittle(t *testing.T) {
	const irdma = 101
	c := newCluster(t, func(f *verbstest.Fabric) *verbstest.Host {
		host := f.RoutedRoCE(1)
		host.Adapters()[0].LimitInline(irdma)
		return host
	})
	g := c.start(1)
	must(t, g.sum(bounded(t), 1)...)
	if g.path() != onRails(0) || c.hosts[0].Adapters()[0].InlineBytes() == 0 {
		t.Errorf("nothing was inline on %s", g.path())
	}
}
