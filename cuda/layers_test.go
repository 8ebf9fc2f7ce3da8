package cuda

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/transfer"
)

// layersLand has rank 0 pull the second of two heads, from and to caches that have an allocation for each layer.
func layersLand(w *world) {
	const layers, blocks, headSize = 3, 24, 8 << 10
	agent := w.newAgent()
	contents := func(rank, layer int) []byte {
		return noise(uint64(10*rank+layer), blocks*(1+rank)*headSize, elem.Uint8)
	}
	buffers := make([]tutti.Buffer, layers)
	for _, layer := range []int{1, 0, 2} { // so that the addresses rise and fall
		buffers[layer] = w.upload(w.alloc(blocks*(1+w.Rank())*headSize), contents(w.Rank(), layer))
	}
	layout := transfer.Layout{Blocks: blocks, BlockSize: (1 + w.Rank()) * headSize, Heads: 1 + w.Rank()}
	region, err := agent.RegisterLayers("kv", buffers, transfer.ReadOnly, layout)
	w.must(err)
	text, _ := region.Handle().MarshalText()
	if w.Rank() == 1 {
		w.post("layers", string(text))
	} else {
		var theirs transfer.Handle
		w.must(theirs.UnmarshalText(w.collect("layers")))
		w.must(agent.Link(w.ctx, theirs.Peer())...)
		random := rand.New(rand.NewPCG(1, 0))
		moved := transfer.Blocks{Dst: random.Perm(blocks)[2:], Src: random.Perm(blocks)[2:], SrcHead: 1, Heads: 1}
		w.must(agent.Do(w.ctx, transfer.PullBlocks(region, theirs, moved)))
		for layer, buffer := range buffers {
			expected, source := contents(0, layer), contents(1, layer)
			for i, dst := range moved.Dst {
				copy(expected[dst*headSize:][:headSize], source[(2*moved.Src[i]+1)*headSize:])
			}
			if !bytes.Equal(w.download(buffer), expected) {
				w.Errorf("layer %d has wrong bytes", layer)
			}
		}
	}
	w.must(w.Do(w.ctx, tutti.Barrier()))
	region.Deregister()
	if w.fake != nil {
		w.until("only the sample was mapped", func() bool { return w.fake.count("mapped") <= 1 })
	}
	w.must(w.Do(w.ctx, tutti.Barrier()))
}

func TestLayersInAllocationsOfTheirOwnAreSlicedByHead(t *testing.T) {
	onFakes(t, "aa", layersLand)
	onFakes(t, "ab", layersLand)
}

func TestLayersOnAGPU(t *testing.T) {
	for _, l := range []layout{"aa", "ab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, layersLand) })
	}
}

func TestATransferWaitsForItsEvent(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		c := w.newCachePair(layerMajor(1, 4, 4096, 4096), layerMajor(1, 4, 4096, 4096), "device")
		event, err := w.fake.NewEvent()
		w.must(err)
		defer w.fake.DestroyEvent(event)
		passed := new(atomic.Bool)
		w.fake.mu.Lock()
		w.fake.events[event].last = passed
		w.fake.mu.Unlock()
		pull := func(blocks transfer.Blocks) *transfer.Request {
			return c.own.Start(w.ctx, transfer.PullBlocks(c.dst, c.src.Handle(), blocks).After(Event{w.device, uintptr(event)}))
		}
		moved := transfer.Blocks{Dst: []int{1}, Src: []int{2}}
		cancelled, kept := pull(transfer.Blocks{Dst: []int{0}, Src: []int{0}}), pull(moved)
		w.must(c.own.Do(w.ctx, transfer.Note(c.peer.Address(), nil)))
		if err := cancelled.Cancel(); !errors.Is(err, context.Canceled) {
			w.Errorf("got %v", err)
		}
		c.verify("a pull before its event")
		passed.Store(true)
		w.must(kept.Wait(w.ctx))
		c.expect(moved)
		c.verify("a pull after its event")
	})
}
