package cuda

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/transfer"
)

// transfers moves shuffled blocks to rank 0, both ways and between every two kinds of memory.
func transfers(direct bool) func(*world) {
	return func(w *world) {
		agent, err := transfer.Listen("127.0.0.1:0", append(w.options, tutti.WithSecret("for tests"))...)
		w.must(err)
		defer agent.Close()
		for round := range 16 {
			push, onDevice := round%2 == 0, [2]bool{round&2 == 0, round&4 == 0}
			layout := []transfer.Layout{
				{Layers: 2, Blocks: 12, BlockSize: 160 << 10},
				{Layers: 3, Blocks: 700, BlockSize: 333},
			}[round/8]
			size := layout.Layers * layout.Blocks * layout.BlockSize
			contents := [2][]byte{noise(uint64(round), size, elem.Uint8), noise(uint64(100+round), size, elem.Uint8)}
			cache := tutti.BufferOf(bytes.Clone(contents[w.Rank()]))
			if onDevice[w.Rank()] {
				cache = w.upload(w.alloc(size), contents[w.Rank()])
			}
			region, err := agent.RegisterCache("kv", cache, transfer.Writable, layout)
			text, _ := region.Handle().MarshalText()
			w.post(fmt.Sprint("handle ", round, w.Rank()), string(text))
			var theirs transfer.Handle
			w.must(err, theirs.UnmarshalText(w.collect(fmt.Sprint("handle ", round, 1-w.Rank()))))
			w.must(agent.Link(w.ctx, theirs.Peer())...)
			random := rand.New(rand.NewPCG(uint64(round), 0))
			blocks := transfer.Blocks{Dst: random.Perm(layout.Blocks)[2:], Src: random.Perm(layout.Blocks)[2:]}
			var launches int64
			if w.fake != nil {
				launches = w.fake.launches.Load()
			}
			w.must(w.Do(w.ctx, tutti.Barrier()))
			if push && w.Rank() == 1 {
				w.must(agent.Do(w.ctx, transfer.PushBlocks(theirs, region, blocks)))
			} else if !push && w.Rank() == 0 {
				w.must(agent.Do(w.ctx, transfer.PullBlocks(region, theirs, blocks)))
			}
			w.must(w.Do(w.ctx, tutti.Barrier()))
			if w.fake != nil && direct && onDevice == [2]bool{true, true} && w.fake.launches.Load()-launches != int64(1-w.Rank()) {
				w.Errorf("rank %d launched %d kernels", w.Rank(), w.fake.launches.Load()-launches)
			}
			region.Deregister()
			for n := range layout.Layers * len(blocks.Dst) {
				layer, i := n/len(blocks.Dst)*layout.Blocks, n%len(blocks.Dst)
				to, from := (layer+blocks.Dst[i])*layout.BlockSize, (layer+blocks.Src[i])*layout.BlockSize
				copy(contents[0][to:][:layout.BlockSize], contents[1][from:])
			}
			if !bytes.Equal(w.download(cache), contents[w.Rank()]) {
				w.Fatalf("round %d: rank %d has wrong bytes", round, w.Rank())
			}
			if onDevice[w.Rank()] {
				w.must(w.device.Free(cache))
			}
		}
		if w.fake != nil {
			w.until("only the sample was mapped", func() bool { return w.fake.count("mapped") <= 1 })
		}
		w.must(w.Do(w.ctx, tutti.Barrier()))
	}
}

func TestTransfersTakeDeviceRegions(t *testing.T) {
	onFakes(t, "aa", transfers(true))
	onFakes(t, "ab", transfers(false))
	onFakes(t, "aa", transfers(false), func(w *world) { w.fake.refusesMap.Store(true) })
}

func TestTransfersOnAGPU(t *testing.T) {
	for _, l := range []layout{"aa", "ab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, transfers(l == "aa")) })
	}
}

func TestRevokeWaitsOutAKernelThatHasBeenLaunched(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		var agents [2]*transfer.Agent
		var regions [2]*transfer.Region
		buffers := [2]tutti.Buffer{w.alloc(1 << 20), w.upload(w.alloc(1<<20), bytes.Repeat([]byte{1}, 1<<20))}
		for i := range agents {
			var err error
			agents[i], err = transfer.Listen("127.0.0.1:0", append(w.options, tutti.WithSecret("for tests"))...)
			w.must(err)
			defer agents[i].Close()
			regions[i], err = agents[i].Register("r", buffers[i], transfer.Writable)
			w.must(err)
		}
		w.must(agents[1].Link(w.ctx, agents[0].Address())...)
		w.fake.hold.Lock()
		launches := w.fake.launches.Load()
		r := agents[1].Start(w.ctx, transfer.Push(regions[0].Handle(), regions[1], transfer.Range{Size: 1 << 20}))
		w.until("the kernel was due", func() bool { return w.fake.launches.Load() > launches })
		var let atomic.Bool
		time.AfterFunc(100*time.Millisecond, func() {
			let.Store(true)
			w.fake.hold.Unlock()
		})
		regions[0].Revoke()
		if !let.Load() {
			w.Error("Revoke returned while a kernel could still write")
		}
		<-r.Done()
	})
}
