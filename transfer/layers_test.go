package transfer_test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// layered is a region that was registered layer by layer.
type layered struct {
	*transfer.Region
	layout transfer.Layout
	memory [][]byte // all of it, with the gaps
	layers [][]byte
}

// The ways in which a cache's layers may lie.
const (
	separate = iota
	endToEnd
	interleaved
	shuffled // interleaved, with no common stride
	arrangements
)

func (a agent) layered(arrangement, layers int, layout transfer.Layout) layered {
	a.t.Helper()
	c := layered{layout: layout}
	alloc := func(size int) []byte {
		memory, free := a.path.memory(size)
		a.t.Cleanup(free)
		fill(memory)
		c.memory = append(c.memory, memory)
		return memory
	}
	size := layout.Blocks * layout.BlockSize
	c.layout.BlockStride = layout.BlockSize
	var all []byte
	if arrangement != separate {
		all = alloc(layers * size)
	}
	for l := range layers {
		switch arrangement {
		case separate:
			c.layers = append(c.layers, alloc(size))
		case endToEnd:
			c.layers = append(c.layers, all[l*size:][:size])
		default:
			c.layers = append(c.layers, all[l*layout.BlockSize:])
			c.layout.BlockStride = layers * layout.BlockSize
		}
	}
	if arrangement == shuffled {
		c.layers = append(c.layers[1:], c.layers[0])
	}
	var err error
	c.Region, err = a.RegisterLayers("kv", buffersOf(c.layers...), transfer.Private, c.layout)
	must(a.t, err)
	a.t.Cleanup(c.Deregister)
	return c
}

func buffersOf(layers ...[]byte) (buffers []tutti.Buffer) {
	for _, layer := range layers {
		buffers = append(buffers, tutti.BufferOf(layer))
	}
	return buffers
}

// heads returns the bytes of some heads, in one row of a block.
func (c layered) heads(layer, block, row, first, count int) []byte {
	rowSize := c.layout.BlockSize / c.layout.Rows
	headSize := rowSize / c.layout.Heads
	return c.layers[layer][block*c.layout.BlockStride+row*rowSize+first*headSize:][:count*headSize]
}

func TestHeadsOfLayersLandWhereTheyAreSentAndNowhereElse(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		to, from := p.pair(t)
		for seed := range uint64(2 * arrangements * arrangements) {
			if testing.Short() && seed%5 != 0 {
				continue
			}
			random := rand.New(rand.NewPCG(seed, 0))
			layers, rows, headSize := 1+random.IntN(5), []int{1, 1, 4}[random.IntN(3)], []int{12, 4 << 10, 20 << 10}[random.IntN(3)]
			layoutOf := func(heads int) transfer.Layout {
				return transfer.Layout{Blocks: 20, BlockSize: heads * headSize, Heads: heads, Rows: rows}
			}
			dst := to.layered(int(seed%arrangements), layers, layoutOf(1+random.IntN(3)))
			src := from.layered(int(seed/arrangements%arrangements), layers, layoutOf(1+random.IntN(3)))
			blocks := transfer.Blocks{Dst: random.Perm(20)[3:], Src: random.Perm(20)[3:], FirstLayer: random.IntN(layers)}
			if seed%3 == 0 { // all blocks in order, so that pieces would merge across layers if they could
				blocks.Dst = slices.Sorted(slices.Values(random.Perm(20)))
				blocks.Src = blocks.Dst
			}
			blocks.Heads = min(dst.layout.Heads, src.layout.Heads)
			blocks.DstHead, blocks.SrcHead = random.IntN(dst.layout.Heads-blocks.Heads+1), random.IntN(src.layout.Heads-blocks.Heads+1)

			before := slices.Concat(dst.memory...)
			for n := range (layers - blocks.FirstLayer) * len(blocks.Dst) * rows {
				layer, i, row := blocks.FirstLayer+n/rows/len(blocks.Dst), n/rows%len(blocks.Dst), n%rows
				copy(dst.heads(layer, blocks.Dst[i], row, blocks.DstHead, blocks.Heads), src.heads(layer, blocks.Src[i], row, blocks.SrcHead, blocks.Heads))
			}
			wanted := slices.Concat(dst.memory...)
			for _, memory := range dst.memory {
				before = before[copy(memory, before):]
			}

			if seed < arrangements*arrangements {
				grant, err := src.Grant(transfer.ReadOnly, blocks.Src)
				must(t, err, to.Do(bounded(t), transfer.PullBlocks(dst.Region, grant.Handle(), blocks)))
			} else {
				grant, err := dst.Grant(transfer.Writable, blocks.Dst)
				must(t, err, from.Do(bounded(t), transfer.PushBlocks(grant.Handle(), src.Region, blocks)))
			}
			dst.Deregister()
			src.Deregister()
			if !bytes.Equal(slices.Concat(dst.memory...), wanted) {
				t.Fatalf("seed %d: %+v from %+v to %+v left wrong bytes", seed, blocks, src.layout, dst.layout)
			}
		}
	})
}

func TestBadLayersAreRefused(t *testing.T) {
	a := paths[0].listen(t, 0)
	memory, layout := make([]byte, 64), transfer.Layout{Blocks: 4, BlockSize: 4}
	for what, layers := range map[string][]tutti.Buffer{
		"0 layers":    nil,
		"1025 layers": make([]tutti.Buffer, transfer.MaxBuffers+1),
		"overlap":     buffersOf(memory[:16], memory[32:], memory[12:]),
		"not fit":     buffersOf(memory[:16], memory[16:31]),
		"its type":    {tutti.BufferOf(memory), tutti.BufferOf(make([]float32, 4))},
	} {
		_, err := a.RegisterLayers("kv", layers, transfer.Private, layout)
		if want(t, err, tutti.ErrInvalidArgument); !strings.Contains(err.Error(), what) {
			t.Errorf("got %v, want %q", err, what)
		}
	}
	layout.Heads = 3
	_, err := a.RegisterLayers("kv", buffersOf(memory), transfer.Private, layout)
	want(t, err, tutti.ErrInvalidArgument)
}

func TestCachesThatDifferAreRefusedBeforeAByteMoves(t *testing.T) {
	a, b := paths[0].pair(t)
	theirs := b.cache("kv", transfer.ReadOnly, 64, transfer.Layout{Layers: 1, Blocks: 2, BlockSize: 32, Heads: 4, Type: "bfloat16"}).Handle()
	one := []int{1}
	for what, c := range map[string]struct {
		layout transfer.Layout
		blocks transfer.Blocks
	}{
		"float16, and the source bfloat16": {transfer.Layout{Heads: 4, Type: "float16"}, transfer.Blocks{}},
		"2 rows of heads":                  {transfer.Layout{Heads: 4, Rows: 2}, transfer.Blocks{}},
		"heads have 16 bytes":              {transfer.Layout{Heads: 2}, transfer.Blocks{Heads: 1}},
		"2 heads and the source 4":         {transfer.Layout{Heads: 2, BlockSize: 16}, transfer.Blocks{}},
		"layouts of both regions":          {transfer.Layout{}, transfer.Blocks{Heads: 1}},
		"a slice of 0 heads":               {transfer.Layout{Heads: 4}, transfer.Blocks{SrcHead: 1}},
		"from head 3 of 4":                 {transfer.Layout{Heads: 4}, transfer.Blocks{SrcHead: 3, Heads: 2}},
	} {
		c.layout.Layers, c.layout.Blocks, c.layout.BlockSize = 1, 2, cmp.Or(c.layout.BlockSize, 32)
		c.blocks.Dst, c.blocks.Src = one, one
		own := a.cache(what, transfer.Private, 64, c.layout)
		before := bytes.Clone(own.bytes)
		err := a.Do(bounded(t), transfer.PullBlocks(own.Region, theirs, c.blocks))
		if err == nil || !strings.Contains(err.Error(), what) || !bytes.Equal(own.bytes, before) {
			t.Errorf("got %v, want %q and no change", err, what)
		}
	}

	halves, err := a.Register("halves", tutti.BufferOf(make([]tutti.Float16, 32)), transfer.Private)
	must(t, err)
	want(t, a.Do(bounded(t), transfer.Pull(halves, theirs, transfer.Range{Size: 2})), tutti.ErrInvalidArgument)
	must(t, a.Do(bounded(t), transfer.Pull(a.region("bytes", transfer.Private, 2).Region, theirs, transfer.Range{Size: 2})))
	layers := a.layered(separate, 2, transfer.Layout{Blocks: 2, BlockSize: 32})
	want(t, a.Do(bounded(t), transfer.Pull(layers.Region, theirs, transfer.Range{Size: 2})), tutti.ErrInvalidArgument)
	if h := layers.Handle(); h.Size() != 128 || h.Layout() != (transfer.Layout{Layers: 2, Blocks: 2, BlockSize: 32, BlockStride: 32}) {
		t.Errorf("the handle has %d bytes and the layout %+v", h.Size(), h.Layout())
	}
}
