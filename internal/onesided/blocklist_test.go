package onesided

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func randomLayout(random *rand.Rand, layers int) Layout {
	l := Layout{Layers: layers, Blocks: 30, BlockSize: 7}
	inner := l.BlockSize + random.IntN(3)/2
	l.BlockStride, l.LayerStride = inner, inner*l.Blocks
	if random.IntN(2) == 0 {
		l.LayerStride, l.BlockStride = inner, inner*layers
	}
	return l
}

func TestChunksOfPairsAddUpToThePiecesAndAreTheSameAtBothEnds(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		layers, count := 1+random.IntN(4), 1+random.IntN(30)
		dst, src := randomLayout(random, layers), randomLayout(random, layers)
		blocks := Blocks{Dst: random.Perm(30)[:count], Src: random.Perm(30)[:count], FirstLayer: random.IntN(layers)}
		if seed%2 == 0 { // so that some merge
			slices.Sort(blocks.Dst)
			slices.Sort(blocks.Src)
		}
		shape, shapeErr := blocks.shape(&dst, &src)
		want, piecesErr := blocks.pieces(&shape)
		pairs, pairsErr := blocks.pairs(&shape)
		if err := errors.Join(shapeErr, piecesErr, pairsErr); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		var got, senderRoom, receiverRoom pieceList
		for c := (cursor{pairs, position{left: shape.bytes(count)}}); !c.atEnd(); {
			bytes, pieces := 1+random.IntN(100), 1+random.IntN(6)
			sent, size := c.nextChunk(&senderRoom, bytes, pieces)
			received, _ := c.nextChunk(&receiverRoom, size, pieces)
			if size == 0 || size > bytes || size != sent.size() || len(sent) > pieces || !slices.Equal(sent, received) {
				t.Fatalf("seed %d: within %d bytes and %d pieces, %v was sent and %v received", seed, bytes, pieces, sent, received)
			}
			for _, p := range sent {
				got.add(p)
			}
			c.advance(size)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("seed %d: got %v, want %v", seed, got, want)
		}
	}
}

func TestAGrantOpensTheSamePairsWithAndWithoutABitmap(t *testing.T) {
	for _, blocks := range []int{100, 100_000} {
		layout := Layout{Layers: 2, Blocks: blocks, BlockSize: 8, LayerStride: 8 * blocks, BlockStride: 8}
		granted := []int{3, 4, blocks - 1}
		r := &Region{ref: regionRef{layout: layout}, grants: make(map[uint64]*Grant)}
		g, err := r.Grant(Writable, granted)
		if err != nil || (g.blocks == nil) != (blocks > 100) {
			t.Fatalf("among %d blocks, the grant has a bitmap of %d words: %v", blocks, len(g.blocks), err)
		}
		for _, block := range []int{0, 2, 3, 4, 5, blocks - 2, blocks - 1, blocks, blocks + 3} {
			l := &blockList{blockShape{layout, layout, 1, 1, 0, 0, 8}, []memory.BlockPair{{Src: uint32(block)}, {Dst: uint32(block)}}}
			_, asSource := l.check(g, true, 0, 1)
			_, asDestination := l.check(g, false, 1, 2)
			refused := !slices.Contains(granted, block)
			if errors.Is(asSource, ErrOutOfBounds) != refused || errors.Is(asDestination, ErrOutOfBounds) != refused {
				t.Errorf("block %d of %d: got %v and %v", block, blocks, asSource, asDestination)
			}
		}
	}
}

func TestAHandleThatMisdescribesItsRegionIsRefused(t *testing.T) {
	need.DefaultSettings()
	t.Setenv("TUTTI_SECRET", "for tests")
	layout := Layout{Layers: 1, Blocks: minPaired, BlockSize: minPairedBlock}
	var regions [2]*Region
	for i := range regions {
		a, err := Listen("127.0.0.1:0", nil)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = a.Close() })
		bytes := slices.Repeat([]byte{byte(i)}, 2*minPaired*minPairedBlock)
		view := memory.View{Data: unsafe.Pointer(&bytes[0]), Length: len(bytes), Type: elem.Uint8}
		if regions[i], err = a.Register("cache", view, Writable, layout); err != nil {
			t.Fatal(err)
		}
	}
	own, theirs := regions[0], regions[1]
	if err := own.agent.Link(t.Context(), theirs.agent.Address())[0]; err != nil {
		t.Fatal(err)
	}
	all := rand.New(rand.NewPCG(1, 0)).Perm(minPaired)
	larger, wider := theirs.Handle(), theirs.Handle()
	larger.ref.size *= 2
	wider.ref.layout.BlockStride *= 2
	for _, h := range []Handle{larger, wider} {
		err := own.agent.Do(t.Context(), &Op{Local: own, Remote: h, Blocks: &Blocks{Dst: all, Src: all}})
		if !errors.Is(err, ErrOutOfBounds) || slices.Max(own.mem.Bytes(0, own.ref.size)) != 0 {
			t.Errorf("a pull with %+v wrote something, or returned %v", h.ref, err)
		}
	}
}
