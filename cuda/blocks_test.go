package cuda

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/transfer"
)

// cachePair is a cache on the GPU and one of a linked agent's in the same process, both filled with noise.
type cachePair struct {
	*world
	own, peer         *transfer.Agent
	dst, src          *transfer.Region
	dstMemory         tutti.Buffer
	expected, sourced []byte // what the destination should hold, and what the source holds
}

func (w *world) newAgent() *transfer.Agent {
	agent, err := transfer.Listen("127.0.0.1:0", append(w.options, tutti.WithSecret("for tests"))...)
	w.must(err)
	w.Cleanup(func() { _ = agent.Close() })
	return agent
}

// newCachePair puts the source in memory of one kind: device, ordinary or shareable.
func (w *world) newCachePair(to, from transfer.Layout, kind string) *cachePair {
	size := func(l transfer.Layout) int { return max(l.Layers*l.LayerStride, l.Blocks*l.BlockStride) }
	c := &cachePair{
		world: w, own: w.newAgent(), peer: w.newAgent(),
		expected: noise(1, size(to), elem.Uint8), sourced: noise(2, size(from), elem.Uint8),
	}
	c.dstMemory = w.upload(w.alloc(size(to)), c.expected)
	source := tutti.BufferOf(c.sourced)
	switch kind {
	case "device":
		source = w.upload(w.alloc(size(from)), c.sourced)
	case "shareable":
		shareable, err := transfer.Alloc[byte](size(from))
		w.must(err)
		w.Cleanup(func() {
			c.src.Deregister()
			w.must(transfer.Free(shareable))
		})
		copy(shareable, c.sourced)
		source = tutti.BufferOf(shareable)
	}
	var dstErr, srcErr error
	c.dst, dstErr = c.own.RegisterCache("dst", c.dstMemory, transfer.Writable, to)
	c.src, srcErr = c.peer.RegisterCache("src", source, transfer.ReadOnly, from)
	w.must(dstErr, srcErr)
	w.must(c.own.Link(w.ctx, c.peer.Address())...)
	return c
}

// expect notes that some blocks have moved, in all layers from their first on.
func (c *cachePair) expect(blocks transfer.Blocks) {
	to, from := c.dst.Handle().Layout(), c.src.Handle().Layout()
	for layer := blocks.FirstLayer; layer < to.Layers; layer++ {
		for i := range blocks.Dst {
			dstAt := layer*to.LayerStride + blocks.Dst[i]*to.BlockStride
			copy(c.expected[dstAt:][:to.BlockSize], c.sourced[layer*from.LayerStride+blocks.Src[i]*from.BlockStride:])
		}
	}
}

func (c *cachePair) verify(what string) {
	c.Helper()
	if !bytes.Equal(c.download(c.dstMemory), c.expected) {
		c.Fatalf("%s left wrong bytes", what)
	}
}

func layerMajor(layers, blocks, size, stride int) transfer.Layout {
	return transfer.Layout{Layers: layers, Blocks: blocks, BlockSize: size, LayerStride: blocks * stride, BlockStride: stride}
}

func blockMajor(layers, blocks, size, stride int) transfer.Layout {
	return transfer.Layout{Layers: layers, Blocks: blocks, BlockSize: size, LayerStride: stride, BlockStride: layers * stride}
}

// blocksLand pulls by the region's handle, pulls under a grant and pushes, with several layouts and kinds of source.
func blocksLand(w *world) {
	random := rand.New(rand.NewPCG(1, 0))
	for _, trial := range []struct {
		to, from transfer.Layout
		kind     string
	}{
		{layerMajor(1, 1500, 4096, 4096), layerMajor(1, 1700, 4096, 8192), "device"},
		{layerMajor(5, 2800, 4096, 4096), blockMajor(5, 2800, 4096, 4096), "device"}, // enough for two launches
		{layerMajor(3, 40, 4099, 4099), blockMajor(3, 50, 4099, 4111), "device"},
		{blockMajor(4, 20, 64<<10, 64<<10), blockMajor(4, 20, 64<<10, 64<<10+16), "device"},
		{layerMajor(2, 40, 64<<10+4, 65<<10), layerMajor(2, 40, 64<<10+4, 65<<10), "device"},
		{layerMajor(2, 600, 4096, 4096), blockMajor(2, 600, 4096, 4096), "ordinary"},
		{layerMajor(2, 600, 4096, 4096), blockMajor(2, 600, 4096, 4096), "shareable"},
	} {
		c := w.newCachePair(trial.to, trial.from, trial.kind)
		for _, way := range []string{"pull", "granted pull", "push"} {
			count := trial.to.Blocks - 2
			blocks := transfer.Blocks{
				Dst: random.Perm(trial.to.Blocks)[:count], Src: random.Perm(trial.from.Blocks)[:count], FirstLayer: trial.to.Layers / 2,
			}
			switch way {
			case "pull":
				w.must(c.own.Do(w.ctx, transfer.PullBlocks(c.dst, c.src.Handle(), blocks)))
			case "granted pull":
				grant, err := c.src.Grant(transfer.ReadOnly, blocks.Src)
				w.must(err)
				w.must(c.own.Do(w.ctx, transfer.PullBlocks(c.dst, grant.Handle(), blocks)))
			case "push":
				w.must(c.peer.Do(w.ctx, transfer.PushBlocks(c.dst.Handle(), c.src, blocks)))
			}
			c.expect(blocks)
			c.verify(fmt.Sprintf("a %s of %+v", way, trial))
		}
	}
}

func TestTransfersOfBlocksFollowBothLayouts(t *testing.T) { onFakes(t, "a", blocksLand) }

func TestTransfersOfBlocksOnAGPU(t *testing.T) { onAGPU(t, "a", blocksLand) }

func TestAPullSendsItsListOnlyIfTheTargetNeedsIt(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		const count = 1000
		layout := layerMajor(1, count, 4096, 4096)
		random := rand.New(rand.NewPCG(2, 0))
		c := w.newCachePair(layout, layout, "device")
		grant, err := c.src.Grant(transfer.ReadOnly, random.Perm(count))
		w.must(err)
		for handle, listed := range map[transfer.Handle]bool{c.src.Handle(): false, grant.Handle(): true} {
			blocks := transfer.Blocks{Dst: random.Perm(count), Src: random.Perm(count)}
			before, launches := c.own.Stats().BytesSent, w.fake.launches.Load()
			w.must(c.own.Do(w.ctx, transfer.PullBlocks(c.dst, handle, blocks)))
			sent := c.own.Stats().BytesSent - before
			launches = w.fake.launches.Load() - launches
			if (sent > count) != listed || launches != 1 {
				w.Errorf("%d bytes were sent and %d kernels launched, where the need of a list is %v", sent, launches, listed)
			}
			c.expect(blocks)
			c.verify("a pull")
		}
	})
}

func TestALonePullOfManyBlocksStartsWithItsHeadAndRevokeWaitsForAll(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		const count = 8192
		layout := layerMajor(1, count, 4096, 4096)
		random := rand.New(rand.NewPCG(4, 0))
		c := w.newCachePair(layout, layout, "device")
		blocks := transfer.Blocks{Dst: random.Perm(count), Src: random.Perm(count)}
		launches := w.fake.launches.Load()
		w.fake.hold.Lock()
		r := c.own.Start(w.ctx, transfer.PullBlocks(c.dst, c.src.Handle(), blocks))
		w.until("the head was due", func() bool { return w.fake.launches.Load() > launches })
		w.fake.hold.Unlock()
		c.dst.Revoke()
		if got := w.fake.launches.Load() - launches; got != 2 {
			w.Errorf("%d kernels had been launched when Revoke returned", got)
		}
		c.expect(blocks)
		c.verify("a pull whose kernels had been launched")
		<-r.Done()
	})
}

func TestAPullOfManyBlocksFallsBackIfItsSourceCannotBeMapped(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		const count = 8192
		layout := layerMajor(1, count, 4096, 4096)
		random := rand.New(rand.NewPCG(5, 0))
		c := w.newCachePair(layout, layout, "shareable")
		blocks := transfer.Blocks{Dst: random.Perm(count), Src: random.Perm(count)}
		w.must(c.own.Do(w.ctx, transfer.PullBlocks(c.dst, c.src.Handle(), blocks)))
		c.expect(blocks)
		c.verify("a pull that fell back")
	})
}

func TestARefusedPullWritesNothingOnAGPU(t *testing.T) { onAGPU(t, "a", refusedPulls) }

func TestARefusedPullWritesNoDeviceMemory(t *testing.T) { onFakes(t, "a", refusedPulls) }

// refusedPulls has lists that are wrong only in their last entry, and then a handle that has been revoked.
func refusedPulls(w *world) {
	const count = 8192
	layout := layerMajor(1, count, 4096, 4096)
	c := w.newCachePair(layout, layout, "device")
	order := rand.New(rand.NewPCG(3, 0)).Perm(count)
	endingIn := func(block int) []int { return append(order[:count-1:count-1], block) }
	pull := func(from transfer.Handle, dst, src []int) error {
		return c.own.Do(w.ctx, transfer.PullBlocks(c.dst, from, transfer.Blocks{Dst: dst, Src: src}))
	}
	grant, err := c.src.Grant(transfer.ReadOnly, order[:count-1])
	w.must(err)
	w.want(pull(grant.Handle(), order, order), transfer.ErrOutOfBounds)
	w.want(pull(c.src.Handle(), order, endingIn(count)), transfer.ErrOutOfBounds)
	w.want(pull(c.src.Handle(), endingIn(-1), order), transfer.ErrOutOfBounds)
	w.want(pull(c.src.Handle(), endingIn(order[0]), order), tutti.ErrInvalidArgument)
	c.src.Revoke()
	w.want(pull(c.src.Handle(), order, order), transfer.ErrRevoked)
	c.verify("a refused pull")
}
