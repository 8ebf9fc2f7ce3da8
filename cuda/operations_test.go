package cuda

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// trial is one operation on one rank. Its buffers are parts of an arena,
// so that it can run on the host and on the device alike.
type trial struct {
	name string
	size int // of the arena
	ops  func(view func(start, count int) tutti.Buffer) []tutti.Op
}

var kinds = []string{
	"AllReduce", "Reduce", "ReduceScatter", "ReduceScatterV", "Broadcast", "AllGather", "AllGatherV",
	"AllToAll", "AllToAllV", "Gather", "GatherV", "Scatter", "ScatterV", "SendRecv", "two in a row",
}

// newTrial draws from a source that is the same on every rank.
func newTrial(random *rand.Rand, kind string, typ elem.Type, r tutti.Reduction, rank, n, most int) trial {
	count := []int{0, 1 + random.IntN(300), 1 + random.IntN(most), most}[min(random.IntN(7), 1+random.IntN(3))]
	root, inPlace, size := random.IntN(n), random.IntN(3) == 0, typ.Size()
	shift := []int{0, 0, size, 1}[(random.IntN(4)+rank*random.IntN(2))%4]
	pair := make([]int, n*n) // symmetric, so that it serves in place too
	for i := range n {
		for j := range i + 1 {
			pair[i*n+j] = random.IntN(count + 1)
			pair[j*n+i] = pair[i*n+j]
		}
	}
	counts, offsets, own := pair[:n], make([]int, n), count
	if kind == "AllToAllV" {
		counts = pair[rank*n:][:n]
	}
	slot := count
	if kind[len(kind)-1] == 'V' {
		slot, own = count+3, counts[rank]
	}
	for i := range offsets {
		offsets[i] = i * slot
	}
	const guard = 256
	all := n * slot
	second := (guard + all*size + 2*guard) &^ (guard - 1)
	name := fmt.Sprintf("%s of %d %v, %v, root %d, in place %v, shifted by %d", kind, count, typ, r, root, inPlace, shift)
	return trial{name, 2 * second, func(view func(start, count int) tutti.Buffer) []tutti.Op {
		big, other := view(guard+shift, all), view(second, all)
		if inPlace && kind != "SendRecv" {
			other = big
		}
		a, b, part := big.Slice(0, count), other.Slice(0, count), other.Slice(offsets[rank], offsets[rank]+own)
		return map[string][]tutti.Op{
			"AllReduce":      {tutti.AllReduce(a, b, r)},
			"Reduce":         {tutti.Reduce(a, b, r, root)},
			"Broadcast":      {tutti.Broadcast(a, b, root)},
			"ReduceScatter":  {tutti.ReduceScatter(part, big, r)},
			"ReduceScatterV": {tutti.ReduceScatterV(part, big, counts, offsets, r)},
			"AllGather":      {tutti.AllGather(big, part)},
			"AllGatherV":     {tutti.AllGatherV(big, part, counts, offsets)},
			"AllToAll":       {tutti.AllToAll(big, other)},
			"AllToAllV":      {tutti.AllToAllV(big, other, counts, offsets, counts, offsets)},
			"Gather":         {tutti.Gather(big, part, root)},
			"GatherV":        {tutti.GatherV(big, part, counts, offsets, root)},
			"Scatter":        {tutti.Scatter(part, big, root)},
			"ScatterV":       {tutti.ScatterV(part, big, counts, offsets, root)},
			"SendRecv": {
				tutti.Recv(a.Slice(0, count/2), (rank+n-1)%n, 0), tutti.Recv(a.Slice(count/2, count), (rank+n-root)%n, 0),
				tutti.Send(b.Slice(0, count/2), (rank+1)%n, 0), tutti.Send(b.Slice(count/2, count), (rank+root)%n, 0),
			},
			"two in a row": {tutti.AllReduce(a, b, r), tutti.Barrier(), tutti.Broadcast(b, a, root)},
		}[kind]
	}}
}

// noise has every bit pattern, with a share of small numbers, and of the largest, where averages overflow.
func noise(seed uint64, size int, typ elem.Type) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(data)
	for at := typ.Size() - 1; at < size && seed>>8%3 != 0; at += typ.Size() {
		data[at] = data[at]&0x81 | [...]byte{0, 0x3c, 0x7e}[seed>>8%3]
		if typ.Size() > 1 && seed>>8%6 == 1 {
			data[at] &= 0x80
		}
	}
	return data
}

// viewsOf returns the function with which a trial takes its buffers from an arena.
func viewsOf(arena tutti.Buffer, typ elem.Type) func(start, count int) tutti.Buffer {
	return func(start, count int) tutti.Buffer {
		v := memory.View{Data: unsafe.Add(arena.Pointer(), start), Length: count, Type: typ, Device: viewOf(arena).Device}
		return tutti.Buffer(v.Opaque())
	}
}

func (w *world) compare(t trial, typ elem.Type, seed uint64, arena tutti.Buffer, queued bool) {
	w.Helper()
	host := noise(seed<<8|uint64(w.Rank()), t.size, typ)
	arena = w.upload(arena, host)
	if queued && testing.Short() && w.fake == nil { // compute-sanitizer knows only what was mapped before a kernel was queued
		w.must(w.Do(w.ctx, t.ops(viewsOf(arena, typ))...))
		w.upload(arena, host)
	}
	w.must(w.Do(w.ctx, t.ops(viewsOf(tutti.BufferOf(host), typ))...))
	if queued {
		w.must(w.enqueue(t.ops(viewsOf(arena, typ))...).Wait(w.ctx))
	} else {
		w.must(w.Do(w.ctx, t.ops(viewsOf(arena, typ))...))
	}
	w.same(arena, host, fmt.Sprintf("seed %d, queued %v: %s", seed, queued, t.name))
}

// same checks that a buffer on the device has the bytes of one on the host.
func (w *world) same(b tutti.Buffer, host []byte, what string) {
	w.Helper()
	if got := w.download(b); !bytes.Equal(got, host) {
		at := 0
		for got[at] == host[at] {
			at++
		}
		w.Fatalf("rank %d, %s: from byte %d the device has %x, and the host %x", w.Rank(), what, at, got[at:][:8], host[at:][:8])
	}
}

func reductions(typ elem.Type, rank int) []tutti.Reduction {
	if typ.IsFloat() {
		return []tutti.Reduction{tutti.Sum, tutti.Prod, tutti.Min, tutti.Max, tutti.Avg, tutti.ScaledSum(0.3 - float64(rank))}
	}
	return []tutti.Reduction{
		tutti.Sum, tutti.Prod, tutti.Min, tutti.Max, tutti.Avg, tutti.ScaledSum(float64(3 - 7*rank)),
		tutti.And, tutti.Or, tutti.Xor,
	}
}

// everyOperation runs each kind on each type, or on one in every so many, and compares the bits with the CPU's.
// A few are large enough to be staged in chunks.
func everyOperation(every int) func(*world) {
	return func(w *world) {
		const usual, large = 40_000, 2_500_000 // bytes
		arena, random, seed := w.alloc(2*w.Size()*large+4096), rand.New(rand.NewPCG(1, uint64(w.Size()))), uint64(0)
		run := func(kind string, typ elem.Type, r tutti.Reduction, bytes int) {
			seed++
			w.compare(newTrial(random, kind, typ, r, w.Rank(), w.Size(), bytes/typ.Size()), typ, seed, arena, random.IntN(2) == 0)
		}
		for typ := elem.Int8; typ < elem.Limit; typ++ {
			choices := reductions(typ, w.Rank())
			for i, kind := range slices.Concat(kinds, slices.Repeat(kinds[:1], 4*len(choices))) {
				if (i+int(typ))%every == 0 {
					run(kind, typ, choices[i%len(choices)], usual)
				}
			}
		}
		for i := 0; i < 2*len(kinds) && !testing.Short() && w.Size() <= 4; i++ {
			run(kinds[i/2], elem.Int32, tutti.Sum, large)
		}
		w.must(w.device.Free(arena))
	}
}

func TestEveryOperationGivesTheBitsOfTheCPU(t *testing.T) {
	for _, l := range []layout{"a", "aa", "aAaA", "aaa apart", "aa in one process", "ab", "aab", "aabb apart"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, everyOperation(5)) })
	}
}

func TestTheSettingsOfPlansApplyToDeviceMemory(t *testing.T) {
	for name, option := range map[string]tutti.Option{
		"reproducible": tutti.WithReproducible(true), "small chunks": tutti.WithChunkSize(16 << 10), "a tree": tutti.WithAlgorithm("tree"),
	} {
		for _, l := range []layout{"aaa apart", "aabcc apart"} {
			t.Run(fmt.Sprint(name, " on ", l), func(t *testing.T) {
				onFakes(t, l, everyOperation(20), func(w *world) { w.options = append(w.options, option) })
			})
		}
	}
}

func TestEveryOperationOnAGPU(t *testing.T) {
	every, layouts := 1, []layout{"a", "aa", "aaa", "aaaa", "aa in one process", "aaa apart in one process",
		"ab", "aabb", "aabb apart in one process", "aa apart", "aaaaaaaaaaaa"}
	if testing.Short() {
		every, layouts = 2, []layout{"aa", "ab", "aa apart", "aabb"}
	}
	for _, l := range layouts {
		every := every
		if l.size() > 4 || l == "aa apart" || l == "aabb" { // their processes take turns on the GPU most often
			every = 4
		}
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, everyOperation(every)) })
	}
}

func conversions(w *world) {
	const count = 3000
	host, err := open(probed{}, PreferGPU)
	w.must(err)
	arena := w.alloc(2 * 8 * count)
	for from := elem.Float32; from < elem.Limit; from++ {
		for to := elem.Float32; to < elem.Limit; to++ {
			data := noise(uint64(to)<<8, arena.Len(), from)
			w.upload(arena, data)
			for device, b := range map[*Device]tutti.Buffer{host: tutti.BufferOf(data), w.device: arena} {
				dst, src := viewOf(b), viewOf(b.Slice(8*count, 16*count))
				dst.Type, dst.Length = to, count
				src.Type, src.Length = from, count
				w.must(device.Scale(tutti.Buffer(dst.Opaque()), tutti.Buffer(src.Opaque()), -0.7))
			}
			if !bytes.Equal(w.download(arena), data) {
				w.Errorf("%v to %v differs from the CPU's", from, to)
			}
		}
	}
}

func TestConversionsGiveTheBitsOfTheCPU(t *testing.T) { onFakes(t, "a", conversions) }
func TestConversionsOnAGPU(t *testing.T)              { onAGPU(t, "a", conversions) }

func TestRanksOnOneGPULaunchOnceBetweenThemAndNothingIsStaged(t *testing.T) {
	onFakes(t, "aaa", func(w *world) {
		data := w.alloc(3 << 18)
		launches, staged := w.fake.launches.Load(), w.fake.hostBytes.Load()
		w.must(w.Do(w.ctx, tutti.AllReduce(data, data, tutti.Sum)))
		w.must(w.enqueue(tutti.AllGather(data, data.Slice(w.Rank()<<18, (w.Rank()+1)<<18))).Wait(w.ctx))
		if got := w.fake.launches.Load() - launches; got != []int64{2, 0, 0}[w.Rank()] || w.fake.hostBytes.Load() != staged {
			w.Errorf("rank %d launched %d kernels, or staged", w.Rank(), got)
		}
	})
}

func TestARankWithItsOwnGPULaunchesOneSmallKernelForACallOfAnySize(t *testing.T) {
	for l, inLockstep := range map[layout]int64{"aaa apart": 1, "aabb apart": 0} {
		onFakes(t, l, func(w *world) {
			data := w.alloc(60 << 20)
			w.sum(data.Slice(0, 8), 1)
			w.upload(data, bytes.Repeat([]byte{2}, data.Len()))
			launches := w.fake.launches.Load()
			w.must(w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
			launches = w.fake.launches.Load() - launches
			if launches != 1 || w.fake.lockstepLaunches.Load() != inLockstep || w.fake.widest.Load() != gpu.LinkBlocks {
				w.Errorf("on %s: %d launches, %d in lockstep, of up to %d blocks", l, launches, w.fake.lockstepLaunches.Load(), w.fake.widest.Load())
			}
			w.holds(data, 2*byte(w.Size()))
		})
	}
}

// Each rank reduces a half within its host, and then a half of that between the hosts. Nothing is left for the CPU.
func TestTheGPUsReduceBetweenHostsToo(t *testing.T) {
	onFakes(t, "aabb apart", func(w *world) {
		const size = 16 << 20
		w.sum(w.alloc(size), 1)
		if got := w.fake.reduced.Load(); got != size/2+size/4 {
			w.Errorf("rank %d's GPU reduced %d bytes", w.Rank(), got)
		}
	})
}

// Ranks may use Do and Enqueue as they like, so the fast path must meet the general one.
func mixedCalls(w *world) {
	data, random := w.alloc(30<<20), rand.New(rand.NewPCG(2, uint64(w.Rank())))
	w.mapWindowsForSanitizer(data)
	for i, size := range []int{8, 1, 3000, 100_000, 30 << 20, 8, 3 << 20, 5, 5, 5, 5, 700_000, 700_000, 700_000} {
		part := w.upload(data, bytes.Repeat([]byte{byte(i)}, size))
		if op := tutti.AllReduce(part, part, tutti.Sum); random.IntN(2) == 0 {
			w.must(w.Do(w.ctx, op))
		} else {
			w.must(w.enqueue(op).Wait(w.ctx))
		}
		w.holds(part, byte(i*w.Size()))
	}
}

func TestDoMeetsEnqueue(t *testing.T) { onFakes(t, "aaa apart", mixedCalls) }

func TestDoMeetsEnqueueOnAGPU(t *testing.T) { onAGPU(t, "aaa apart", mixedCalls) }

// sum checks an AllReduce of a buffer of bytes, in which each rank gives a value.
func (w *world) sum(b tutti.Buffer, value byte) {
	w.Helper()
	if viewOf(b).Device == 0 {
		copy(viewOf(b).Bytes(), bytes.Repeat([]byte{value}, b.Len()))
	} else {
		w.upload(b, bytes.Repeat([]byte{value}, b.Len()))
	}
	w.must(w.Do(w.ctx, tutti.AllReduce(b, b, tutti.Sum)))
	w.holds(b, value*byte(w.Size()))
}

func (w *world) holds(b tutti.Buffer, value byte) {
	w.Helper()
	if got := w.download(b); bytes.Count(got, []byte{value}) != len(got) {
		w.Fatalf("process %d has %d to %d, want %d", w.number, slices.Min(got), slices.Max(got), value)
	}
}

func TestDataIsStagedWhereMemoryCannotBeShared(t *testing.T) {
	for name, change := range map[string]func(*world){
		"the driver refuses": func(w *world) { w.fake.refusesMap.Store(true) },
		"reads go wrong":     func(w *world) { w.fake.spoilMapping = func(b []byte) []byte { return make([]byte, len(b)) } },
		"writes are lost":    func(w *world) { w.fake.losesPeerWrites.Store(true) },
		"it is turned off":   func(w *world) { w.options = append(w.options, tutti.WithCUDAIPC(false)) },
		"a rank fell back":   func(w *world) { w.device, _ = open(probed{}, PreferGPU) },
	} {
		t.Run(name, func(t *testing.T) {
			onFakes(t, "aaa", func(w *world) {
				data := w.alloc(3 << 20)
				w.sum(data, 5)
				if w.Rank() == 0 {
					w.must(w.enqueue(tutti.Send(w.upload(data, bytes.Repeat([]byte{9}, data.Len())), 2, 0)).Wait(w.ctx))
				} else if w.Rank() == 2 {
					w.must(w.enqueue(tutti.Recv(data, 0, 0)).Wait(w.ctx))
					w.holds(data, 9)
				}
				if w.fake.bytes("mapped") >= 64<<20 || w.Rank() == 0 && w.fake.hostBytes.Load() < int64(2*data.Len()) {
					w.Error("a window was mapped, or the data was not staged")
				}
			}, func(w *world) {
				if w.number == 2 {
					change(w)
				}
			})
		})
	}
}

func TestARankWithoutAGPUMayIgnoreADeviceBuffer(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		ignored, options := w.alloc(2), []tutti.Option{tutti.WithInterfaces("lo")}
		id, err := tutti.NewID(options...)
		w.must(err)
		gathered := make([]byte, 2)
		var ranks sync.WaitGroup
		for rank, dst := range []tutti.Buffer{tutti.BufferOf(gathered), ignored} {
			ranks.Go(func() {
				c, err := tutti.Init(w.ctx, id, 2, rank, options...)
				w.must(err)
				w.must(c.Do(w.ctx, tutti.Gather(dst, tutti.BufferOf([]byte{byte(7 + rank)}), 0)), c.Close())
			})
		}
		ranks.Wait()
		if !bytes.Equal(gathered, []byte{7, 8}) {
			w.Errorf("the root has %v", gathered)
		}
	})
}
