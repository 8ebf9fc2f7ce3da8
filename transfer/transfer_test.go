package transfer_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/transfer"
)

// blocksOp returns a transfer between two agents, and the one that starts it.
func blocksOp(push bool, to, from agent, dst, src region, blocks transfer.Blocks) (agent, transfer.Op) {
	if push {
		return from, transfer.PushBlocks(dst.Handle(), src.Region, blocks)
	}
	return to, transfer.PullBlocks(dst.Region, src.Handle(), blocks)
}

func randomLayout(random *rand.Rand, layers, blockSize int) (l transfer.Layout, size int) {
	l = transfer.Layout{Layers: layers, Blocks: 20 + random.IntN(20), BlockSize: blockSize}
	inner := blockSize + random.IntN(2)*random.IntN(100)
	l.BlockStride, l.LayerStride = inner, inner*l.Blocks
	if random.IntN(2) == 0 {
		l.LayerStride, l.BlockStride = inner, inner*layers
	}
	return l, inner * layers * l.Blocks
}

func TestBlocksLandWhereTheyAreSentAndNowhereElse(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		for seed := range uint64(24) {
			random := rand.New(rand.NewPCG(seed, 0))
			layers, blockSize := 1+random.IntN(4), []int{1, 777, 4096, 20_000}[seed/2%4]
			to, dstSize := randomLayout(random, layers, blockSize)
			from, srcSize := randomLayout(random, layers, blockSize)
			dst, src := a.cache("dst", transfer.Writable, dstSize, to), b.cache("src", transfer.ReadOnly, srcSize, from)
			count, first := random.IntN(21), random.IntN(layers)
			blocks := transfer.Blocks{
				Dst: random.Perm(to.Blocks)[:count], Src: random.Perm(from.Blocks)[:count],
				FirstLayer: first, Layers: random.IntN(layers - first + 1),
			}
			if seed%3 == 0 { // so that some merge
				slices.Sort(blocks.Dst)
				slices.Sort(blocks.Src)
			}
			expected, source := slices.Clone(dst.bytes), slices.Clone(src.bytes)
			for layer := first; layer < layers && (blocks.Layers == 0 || layer < first+blocks.Layers); layer++ {
				for i := range count {
					dstAt := layer*to.LayerStride + blocks.Dst[i]*to.BlockStride
					srcAt := layer*from.LayerStride + blocks.Src[i]*from.BlockStride
					copy(expected[dstAt:][:blockSize], source[srcAt:])
				}
			}
			initiator, op := blocksOp(seed%2 == 0, a, b, dst, src, blocks)
			must(t, initiator.Do(bounded(t), op))
			dst.Deregister()
			src.Deregister()
			if !bytes.Equal(dst.bytes, expected) || !bytes.Equal(src.bytes, source) {
				t.Fatalf("seed %d: wrong bytes", seed)
			}
		}
	})
}

func TestANotificationComesOnlyAfterTheData(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		own, theirs := a.region("own", transfer.Private, large/8), b.region("theirs", transfer.Writable, large/8)
		h, err := a.Lookup(bounded(t), b.Address(), "theirs")
		must(t, err)
		for i, op := range []transfer.Op{
			transfer.Push(h, own.Region, own.all()), transfer.Pull(own.Region, h, own.all()), transfer.Push(h, own.Region),
		} {
			if i < 2 {
				fill([]region{own, theirs}[i].bytes)
			}
			note := bytes.Repeat([]byte{byte(i)}, i*transfer.MaxNote/2)
			r := a.Start(bounded(t), op.Notify(note))
			e := b.await(transfer.Notified)
			if e.Peer != a.Address() || e.Region != "theirs" || !bytes.Equal(e.Note, note) {
				t.Fatalf("got a note of %d bytes from %s about %q", len(e.Note), e.Peer, e.Region)
			}
			expected := theirs.bytes
			if i == 1 {
				expected = slices.Clone(theirs.bytes)
				fill(theirs.bytes) // the note says that it may be reused
				must(t, r.Wait(bounded(t)))
			}
			if i < 2 && !bytes.Equal(own.bytes, expected) {
				t.Fatal("the note came before the data")
			}
			must(t, r.Wait(bounded(t)))
		}
	})
}

func TestARefusalReachesTheInitiatorAndWritesNothing(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		const blocks = 30_000 // whose list takes several frames
		layout := transfer.Layout{Layers: 1, Blocks: blocks, BlockSize: 8}
		cache := func(on agent, name string, access transfer.Access) region {
			return on.cache(name, access, blocks*8, layout)
		}
		own := cache(a, "own", transfer.Private)
		private := cache(b, "private", transfer.Private)
		readOnly := cache(b, "read-only", transfer.ReadOnly)
		revoked := cache(b, "revoked", transfer.Writable)
		gone := cache(b, "gone", transfer.Writable)
		renewed := cache(b, "renewed", transfer.Writable)
		list := transfer.Blocks{Dst: rand.New(rand.NewPCG(1, 0)).Perm(blocks)}
		list.Src = list.Dst
		grant := func(access transfer.Access, blocks []int) *transfer.Grant {
			g, err := private.Grant(access, blocks)
			must(t, err)
			return g
		}
		allButLast := grant(transfer.Writable, list.Dst[:blocks-1])
		toRead := grant(transfer.ReadOnly, list.Dst)
		ended := grant(transfer.Writable, list.Dst)
		ended.Revoke()
		revoked.Revoke()
		gone.Deregister()
		renewed.Deregister()
		regions := []region{own, private, readOnly, revoked, gone, renewed, cache(b, "renewed", transfer.Writable)}
		snapshot := func() (all []byte) {
			for _, r := range regions {
				all = append(all, r.bytes...)
			}
			return all
		}
		before := snapshot()
		for h, kind := range map[transfer.Handle]error{
			private.Handle(): transfer.ErrUnknownRegion, gone.Handle(): transfer.ErrUnknownRegion, renewed.Handle(): transfer.ErrStale,
			readOnly.Handle(): transfer.ErrReadOnly, toRead.Handle(): transfer.ErrReadOnly,
			revoked.Handle(): transfer.ErrRevoked, ended.Handle(): transfer.ErrRevoked, allButLast.Handle(): transfer.ErrOutOfBounds,
		} {
			want(t, a.Do(bounded(t), transfer.PushBlocks(h, own.Region, list).Notify(nil)), kind)
			if !errors.Is(kind, transfer.ErrReadOnly) {
				want(t, a.Do(bounded(t), transfer.PullBlocks(own.Region, h, list).Notify(nil)), kind)
			}
		}
		for name, kind := range map[string]error{
			"none": transfer.ErrUnknownRegion, "private": transfer.ErrUnknownRegion, "revoked": transfer.ErrRevoked,
		} {
			_, err := a.Lookup(bounded(t), b.Address(), name)
			want(t, err, kind)
		}
		if !bytes.Equal(snapshot(), before) || b.notes() != nil {
			t.Error("a refused transfer had an effect")
		}
		must(t, a.Do(bounded(t), transfer.PullBlocks(own.Region, toRead.Handle(), list)))
	})
}

func TestAGrantCoversEveryLayerOfItsLargeBlocksAndNoOther(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		const blocks, size = 2100, 2 * 2100 * 4096 // whose list takes two frames
		layout := transfer.Layout{Layers: 2, Blocks: blocks, BlockSize: 4096}
		own, theirs := a.cache("own", transfer.Private, size, layout), b.cache("theirs", transfer.Private, size, layout)
		order := rand.New(rand.NewPCG(4, 0)).Perm(blocks)
		list := transfer.Blocks{Dst: order, Src: order}
		allButLast, partErr := theirs.Grant(transfer.Writable, order[:blocks-1])
		all, err := theirs.Grant(transfer.Writable, order)
		must(t, partErr, err)
		before := slices.Concat(own.bytes, theirs.bytes)
		want(t, a.Do(bounded(t), transfer.PushBlocks(allButLast.Handle(), own.Region, list)), transfer.ErrOutOfBounds)
		want(t, a.Do(bounded(t), transfer.PullBlocks(own.Region, allButLast.Handle(), list)), transfer.ErrOutOfBounds)
		if !bytes.Equal(slices.Concat(own.bytes, theirs.bytes), before) {
			t.Error("a refused transfer had an effect")
		}
		must(t, a.Do(bounded(t), transfer.PullBlocks(own.Region, all.Handle(), list)))
		if !bytes.Equal(own.bytes, theirs.bytes) {
			t.Error("wrong bytes")
		}
	})
}

func TestBadArgumentsAreRefusedAtOnce(t *testing.T) {
	a, b := paths[0].pair(t)
	layout := transfer.Layout{Layers: 2, Blocks: 4, BlockSize: 8}
	own := a.cache("own", transfer.ReadOnly, 64, layout)
	theirs := b.cache("theirs", transfer.Writable, 64, layout)
	plain := b.region("plain", transfer.Writable, 64)
	blocks := func(b transfer.Blocks) transfer.Op { return transfer.PushBlocks(theirs.Handle(), own.Region, b) }
	one, many := []int{0}, make([]int, transfer.MaxPieces/2+1)
	for kind, ops := range map[error][]transfer.Op{
		tutti.ErrInvalidArgument: {
			{},
			transfer.Push(transfer.Handle{}, own.Region),
			transfer.Push(theirs.Handle(), plain.Region),
			transfer.Push(own.Handle(), own.Region),
			transfer.Push(theirs.Handle(), own.Region).Notify(make([]byte, transfer.MaxNote+1)),
			transfer.Push(theirs.Handle(), own.Region, make([]transfer.Range, transfer.MaxPieces+1)...),
			blocks(transfer.Blocks{Dst: many, Src: many}),
			blocks(transfer.Blocks{Dst: one}),
			blocks(transfer.Blocks{Dst: []int{1, 1}, Src: []int{0, 1}}),
			transfer.PushBlocks(plain.Handle(), own.Region, transfer.Blocks{Dst: one, Src: one}),
		},
		transfer.ErrOutOfBounds: {
			blocks(transfer.Blocks{Dst: []int{4}, Src: one}),
			blocks(transfer.Blocks{Dst: one, Src: []int{-1}}),
			blocks(transfer.Blocks{Dst: one, Src: one, FirstLayer: 2}),
			blocks(transfer.Blocks{Dst: one, Src: one, FirstLayer: 1, Layers: math.MaxInt}),
			transfer.Pull(own.Region, plain.Handle(), transfer.Range{Src: 1, Size: 64}),
			transfer.Pull(own.Region, plain.Handle(), transfer.Range{Dst: math.MaxInt, Size: 2}),
		},
	} {
		for i, op := range ops {
			select {
			case <-a.Start(t.Context(), op).Done():
				want(t, a.Do(t.Context(), op), kind)
			default:
				t.Errorf("operation %d of those that are %q was started", i, kind)
			}
		}
	}
	data := tutti.BufferOf(make([]float32, 16))
	for _, l := range []transfer.Layout{
		{},
		{Layers: 3, Blocks: 4, BlockSize: 8},
		{Layers: 2, Blocks: 2, BlockSize: 8, LayerStride: 8, BlockStride: 8},
		{Layers: 2, Blocks: 2, BlockSize: 8, LayerStride: math.MaxInt, BlockStride: 8},
	} {
		_, err := a.RegisterCache("new", data, transfer.Writable, l)
		want(t, err, tutti.ErrInvalidArgument)
	}
	second := func(_ any, err error) error { return err }
	for _, err := range slices.Concat(a.Link(t.Context(), "nonsense", ":1", a.Address()), []error{
		second(a.Register("own", data, transfer.Writable)),
		second(a.Register("", data, transfer.Writable)),
		second(a.Register("new", tutti.Buffer{}, transfer.Writable)),
		second(transfer.Listen("127.0.0.1:0")),
		second(transfer.Alloc[byte](0)),
		transfer.Free(own.bytes[1:]),
		new(transfer.Handle).UnmarshalText([]byte("AQ")),
	}) {
		want(t, err, tutti.ErrInvalidArgument)
	}
	want(t, second(own.Grant(transfer.Writable, one)), transfer.ErrReadOnly)
	want(t, second(own.Grant(transfer.ReadOnly, []int{4})), transfer.ErrOutOfBounds)
}

func TestAHandleTravelsAsText(t *testing.T) {
	cache := paths[0].listen(t, 0).cache("kv", transfer.Private, 64, transfer.Layout{Layers: 2, Blocks: 4, BlockSize: 8})
	g, err := cache.Grant(transfer.ReadOnly, []int{1})
	must(t, err)
	for _, sent := range []transfer.Handle{g.Handle(), {}} {
		var got transfer.Handle
		text, err := json.Marshal(sent)
		must(t, err, json.Unmarshal(text, &got))
		if got != sent {
			t.Errorf("got %v, want %v", got, sent)
		}
	}
}

func armed(t *testing.T, text string) tutti.Option {
	rules, err := fault.Parse(text)
	set := new(fault.Set)
	must(t, err, set.Arm(rules...))
	return tutti.WithFaults(set)
}

func TestNothingLandsAfterACancelOrARevocation(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		for round := range 8 {
			dst, src := a.region("dst", transfer.Writable, large), b.region("src", transfer.ReadOnly, large)
			initiator, op := blocksOp(round%2 == 0, a, b, dst, src, transfer.Blocks{Dst: []int{0}, Src: []int{0}})
			before := a.Stats().BytesReceived
			r := initiator.Start(bounded(t), op.Notify(nil))
			// A link counts what it has read ahead, up to 8 KiB, before the agent has seen the transfer open.
			until(t, "data came", func() bool { return a.Stats().BytesReceived > before+32<<10 })
			kind := transfer.ErrRevoked
			switch round / 2 {
			case 0:
				kind = context.Canceled
				if errors.Is(r.Cancel(), transfer.ErrUnconfirmed) {
					dst.Revoke()
				}
			case 1:
				dst.Revoke()
			case 2:
				dst.Deregister()
			case 3:
				expected := slices.Clone(src.bytes)
				src.Deregister()
				clear(src.bytes)
				if r.Wait(bounded(t)) == nil && !bytes.Equal(dst.bytes, expected) {
					t.Fatal("a transfer of a source that was taken back succeeded with its new contents")
				}
				dst.Revoke()
			}
			clear(dst.bytes)
			err := r.Wait(bounded(t))
			if notes := slices.Concat(a.notes(), b.notes()); err == nil && len(notes) != 1 {
				t.Fatalf("round %d succeeded with %d notes", round, len(notes))
			} else if err != nil {
				want(t, err, kind)
			}
			_, _ = b.Lookup(bounded(t), a.Address(), "none") // behind all that was sent
			if slices.Max(dst.bytes) != 0 {
				t.Fatalf("round %d: a write landed late", round)
			}
			dst.Deregister()
			src.Deregister()
		}
	})
}

func TestSmallTransfersOvertakeLargeOnes(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		src, dst := a.region("src", transfer.Private, large), b.region("dst", transfer.Writable, large+8)
		ctx, cancel := context.WithCancel(bounded(t))
		defer cancel()
		var bulk []*transfer.Request
		long := slices.Repeat([]transfer.Range{src.all()}, 2000)
		for range 200 {
			bulk = append(bulk, a.Start(ctx, transfer.Push(dst.Handle(), src.Region, long...)))
		}
		for range 3 {
			must(t, a.Do(ctx, transfer.Push(dst.Handle(), src.Region, transfer.Range{Dst: large, Size: 8})))
		}
		cancel()
		for _, r := range bulk {
			want(t, r.Wait(bounded(t)), context.Canceled)
		}
	})
}

func TestManyPiecesCostInProportionToTheirNumber(t *testing.T) {
	if testing.Short() {
		return
	}
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		cost := func(count int) (allocated float64, took time.Duration) {
			layout := transfer.Layout{Layers: 1, Blocks: count, BlockSize: 1024}
			dst := a.cache(fmt.Sprint(count), transfer.Private, count<<10, layout)
			src := b.cache(fmt.Sprint(count), transfer.ReadOnly, count<<10, layout)
			random := rand.New(rand.NewPCG(2, 0))
			blocks := transfer.Blocks{Dst: random.Perm(count), Src: random.Perm(count)}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			began := time.Now()
			must(t, a.Do(bounded(t), transfer.PullBlocks(dst.Region, src.Handle(), blocks)))
			took = time.Since(began)
			runtime.ReadMemStats(&after)
			for i, block := range blocks.Dst {
				if !bytes.Equal(dst.bytes[block<<10:][:1024], src.bytes[blocks.Src[i]<<10:][:1024]) {
					t.Fatalf("block %d is wrong", block)
				}
			}
			return float64(after.TotalAlloc-before.TotalAlloc) / float64(count), took / time.Duration(count)
		}
		for _, count := range []int{10_000, 100_000} {
			allocated, took := cost(count)
			t.Logf("%d pieces: %.0f B and %v each", count, allocated, took)
			if allocated > 150 || took > 100*time.Microsecond {
				t.Error("that is too much")
			}
		}
	})
}

func TestTransfersAreExactThroughBrokenConnections(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		rules := map[string]string{"tcp": "tcp.reset p=0.05 seed=1", "rdma": "rdma.poll p=0.02 seed=1"}[p.Transport]
		if rules == "" {
			return
		}
		a, b := p.pair(t, armed(t, rules))
		const count = 64
		layout := transfer.Layout{Layers: 1, Blocks: count, BlockSize: 20_000}
		dst, src := a.cache("dst", transfer.Writable, count*20_000, layout), b.cache("src", transfer.ReadOnly, count*20_000, layout)
		order := rand.New(rand.NewPCG(3, 0)).Perm(count)
		for round, ctx := 0, bounded(t); a.Stats().Recoveries < 20; round++ {
			fill(src.bytes)
			initiator, op := blocksOp(round%2 == 0, a, b, dst, src, transfer.Blocks{Dst: order, Src: order})
			must(t, initiator.Do(ctx, op.Notify(nil)))
			if notes := slices.Concat(a.notes(), b.notes()); !bytes.Equal(dst.bytes, src.bytes) || len(notes) != 1 {
				t.Fatalf("round %d had %d notes, or wrong bytes", round, len(notes))
			}
		}
	})
}

func TestUnreadNotificationsAreBoundedAndNoneIsLost(t *testing.T) {
	a, b := paths[0].pair(t)
	dst, src := b.region("r", transfer.Writable, 1), a.region("r", transfer.Private, 1)
	op := transfer.Push(dst.Handle(), src.Region, transfer.Range{Size: 1}).Notify(nil)
	const limit = 16384
	ctx, refused := bounded(t), 0
	var requests []*transfer.Request
	for range limit + 100 {
		requests = append(requests, a.Start(ctx, op))
	}
	for _, r := range requests {
		if err := r.Wait(ctx); err != nil {
			want(t, err, transfer.ErrBacklog)
			refused++
		}
	}
	if notes := len(b.notes()); notes != limit || refused != 100 {
		t.Errorf("%d notes came, and %d were refused", notes, refused)
	}
	must(t, a.Do(ctx, op))
}
