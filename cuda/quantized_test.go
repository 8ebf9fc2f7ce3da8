package cuda

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/quant"
)

var quantizedTypes = []elem.Type{elem.Float32, elem.BFloat16, elem.Float16}

// hardFloats is noise with some infinities and NaN in it, and some blocks of zeros.
func hardFloats(seed uint64, size int, typ elem.Type) []byte {
	data, random := noise(seed, size, typ), rand.New(rand.NewPCG(seed, 0))
	count := size / typ.Size()
	for i := 0; i < count; i += 1 + random.IntN(2000) {
		at := data[i*typ.Size():]
		switch x := []float64{math.Inf(1), math.Inf(-1), math.NaN(), 0}[random.IntN(4)]; {
		case x == 0:
			clear(at[:min(len(at), 2*quant.Block*typ.Size())])
		case typ == elem.Float32:
			binary.LittleEndian.PutUint32(at, math.Float32bits(float32(x)))
		default:
			binary.LittleEndian.PutUint16(at, typ.Format().Round(float32(x)))
		}
	}
	return data
}

// quantizedCall is a quantised reduction, as all ranks make it.
type quantizedCall struct {
	kind              string
	typ               elem.Type
	bits, count       int
	reduction         int // Sum, Avg or ScaledSum
	feedback, inPlace bool
	shift             int // of the source, in bytes
	seed              uint64
}

// newQuantizedCall returns a call of up to most elements for each rank. Its number decides the kind, the type and the width.
func newQuantizedCall(number, most int) quantizedCall {
	random := rand.New(rand.NewPCG(uint64(number), 5))
	q := quantizedCall{
		kind: []string{"AllReduce", "ReduceScatter", "AllReduce", "ReduceScatterV", "AllReduce"}[number%5],
		typ:  quantizedTypes[number%3], bits: 4 << (number % 2), reduction: random.IntN(3), seed: random.Uint64N(1 << 16),
		count: []int{random.IntN(70), random.IntN(most), most}[random.IntN(3)],
	}
	q.feedback = q.reduction != 2 && random.IntN(3) > 0
	q.inPlace = !q.feedback && random.IntN(2) == 0
	q.shift = []int{0, 0, q.typ.Size(), 1}[random.IntN(4)]
	return q
}

// arenaSize leaves room for a block for each rank, the destination, and guards around them.
func (q quantizedCall) arenaSize(ranks int) int {
	return ((ranks+1)*(q.count+3)*q.typ.Size() + 1024) &^ 255
}

// op returns a rank's operation on the buffers of an arena.
func (q quantizedCall) op(arena tutti.Buffer, rank, ranks int) tutti.Op {
	counts, offsets := make([]int, ranks), make([]int, ranks)
	for i := range counts {
		switch q.kind {
		case "ReduceScatterV":
			counts[i], offsets[i] = q.count*i/ranks, (ranks-1-i)*(q.count+3)
		case "ReduceScatter":
			counts[i], offsets[i] = q.count, i*q.count
		default:
			counts[i] = q.count
		}
	}
	view := viewsOf(arena, q.typ)
	src := view(256+q.shift, ranks*(q.count+3))
	dst := view((src.Len()*q.typ.Size()+768)&^255, counts[rank])
	if q.inPlace {
		dst = src.Slice(offsets[rank], offsets[rank]+counts[rank])
	}
	r := []tutti.Reduction{tutti.Sum, tutti.Avg, tutti.ScaledSum(0.3 - float64(rank))}[q.reduction]
	op := map[string]tutti.Op{
		"AllReduce":      tutti.AllReduce(dst, src.Slice(0, q.count), r),
		"ReduceScatter":  tutti.ReduceScatter(dst, src.Slice(0, ranks*q.count), r),
		"ReduceScatterV": tutti.ReduceScatterV(dst, src, counts, offsets, r),
	}[q.kind].Quantized(q.bits)
	if q.feedback {
		return op.WithErrorFeedback()
	}
	return op
}

// The ways to run a call on device memory.
const (
	byDo = iota
	byEnqueue
	byReplays
	ways
)

// compareQuantized checks that a call leaves the same bytes on the device as it does on the host, in the communicator reference.
func (w *world) compareQuantized(q quantizedCall, arena tutti.Buffer, way int, reference *tutti.Comm) {
	w.Helper()
	op := q.op(arena, w.Rank(), w.Size())
	if testing.Short() && w.fake == nil { // compute-sanitizer knows only what was mapped before a kernel was queued
		w.must(w.Do(w.ctx, op))
	}
	runs, run := 1, func() { w.must(w.Do(w.ctx, op)) }
	switch {
	case way == byEnqueue:
		run = func() { w.must(w.enqueue(op).Wait(w.ctx)) }
	case way == byReplays && viewOf(arena).Device != 0:
		g := w.captureOps(op)
		defer func() { w.must(g.destroy()) }()
		run = func() { w.must(g.launch(w.stream)) }
	}
	if way == byReplays {
		runs = 2
	}
	step := w.newLatch()
	for i := range runs {
		host := hardFloats((q.seed+uint64(i))<<8|uint64(w.Rank()), q.arenaSize(w.Size()), q.typ)
		part := w.upload(arena, host)
		w.must(reference.Do(w.ctx, q.op(tutti.BufferOf(host), w.Rank(), w.Size())))
		run()
		step.Store(0)
		w.goesOn(w.follow(step))
		w.same(part, host, fmt.Sprintf("run %d, in way %d, of %+v", i, way, q))
	}
}

// quantizedCalls compares that many calls with the CPU's, and then two long ones if that is asked for.
func (w *world) quantizedCalls(calls int, long bool, reference *tutti.Comm) {
	// Which rank keeps which part of an AllReduce's residual depends on the chunks. The usual size is one chunk in any memory.
	const usual, longest = 20_001, 3_000_001
	arena := w.alloc(quantizedCall{typ: elem.Float32, count: longest}.arenaSize(w.Size()))
	for number := range calls {
		w.compareQuantized(newQuantizedCall(100*w.Size()+number, usual), arena, number/3%ways, reference)
	}
	if long {
		w.compareQuantized(quantizedCall{kind: "AllReduce", typ: elem.Float32, bits: 8, count: longest, inPlace: true, seed: 4}, arena, byEnqueue, reference)
		w.compareQuantized(quantizedCall{kind: "ReduceScatter", typ: elem.BFloat16, bits: 4, count: longest, feedback: true, seed: 4}, arena, byDo, reference)
	}
	w.must(w.Err())
}

// child returns a communicator of the same ranks, with other options.
func (w *world) child(options ...tutti.Option) *tutti.Comm {
	c, err := w.Split(w.ctx, 0, w.Rank(), options...)
	w.must(err)
	w.Cleanup(func() { _ = c.Close() })
	return c
}

// onEachQuantizedPath gives run a scenario of that many calls for each way in which a device plan can run.
func onEachQuantizedPath(t *testing.T, calls int, long bool, run func(*testing.T, layout, func(*world))) {
	with := func(options ...tutti.Option) func(*world) *tutti.Comm {
		return func(w *world) *tutti.Comm {
			w.Comm = w.child(options...)
			return w.Comm
		}
	}
	withoutIPC := func(w *world) *tutti.Comm { // each rank then counts as a host, as it does in a reproducible result
		reference := w.child(tutti.WithReproducible(true))
		w.Comm = w.child(tutti.WithCUDAIPC(false))
		return reference
	}
	withoutAGPU := func(w *world) *tutti.Comm {
		if w.Rank() == 1 {
			w.device, _ = open(probed{}, PreferGPU)
		}
		return with(WithDevice(w.device))(w)
	}
	for _, c := range []struct {
		name   string
		layout layout
		adapt  func(*world) (reference *tutti.Comm)
	}{
		{"one rank", "a", with()},
		{"one GPU", "aa", with()},
		{"lockstep", "aaa apart in one process", with()},
		{"reproducible on one GPU", "aa", with(tutti.WithReproducible(true))},
		{"reproducible beside lockstep", "aa in one process", with(tutti.WithReproducible(true))},
		{"two hosts", "ab", with()},
		{"launches for each tick", "aabb", with()},
		{"kernels that stay", "aabb apart in one process", with()},
		{"small chunks", "abaca", with(tutti.WithChunkSize(16 << 10))},
		{"no IPC", "aab", withoutIPC},
		{"a rank without a GPU", "aab", withoutAGPU},
	} {
		t.Run(c.name, func(t *testing.T) {
			run(t, c.layout, func(w *world) {
				reference := c.adapt(w)
				w.sum(w.alloc(8), 1) // which opens the fast path, where there is one
				w.quantizedCalls(calls, long && w.Size() < 5, reference)
			})
		})
	}
}

func TestQuantizedReductionsGiveTheBitsOfTheCPU(t *testing.T) {
	onEachQuantizedPath(t, 18, false, func(t *testing.T, l layout, scenario func(*world)) { onFakes(t, l, scenario) })
}

func TestQuantizedReductionsOnAGPU(t *testing.T) {
	if testing.Short() {
		onAGPU(t, "aab", func(w *world) { w.quantizedCalls(18, false, w.Comm) })
		return
	}
	onEachQuantizedPath(t, 90, true, onAGPU)
}

func TestOnOneHostAQuantizedCallKeepsItsFastPath(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		q, arena := quantizedCall{kind: "AllReduce", typ: elem.Float32, bits: 4, count: 1000}, w.alloc(1<<20)
		w.sum(arena, 1)
		for _, q.feedback = range []bool{false, true} {
			w.compareQuantized(q, arena, byEnqueue, w.Comm)
		}
		if got := w.fake.lockstepLaunches.Load(); got != 2 {
			w.Errorf("%d calls went in lockstep", got)
		}
	})
	onFakes(t, "aa", func(w *world) {
		arena, launches := w.alloc(2<<20), w.fake.launches.Load()
		w.compareQuantized(quantizedCall{kind: "AllReduce", typ: elem.Float32, bits: 4, count: 1000}, arena, byEnqueue, w.Comm)
		if got := w.fake.launches.Load() - launches; got != int64(1-w.Rank()) {
			w.Errorf("rank %d launched %d kernels", w.Rank(), got)
		}
	})
}

// exactAndQuantized has one call that needs three kernels in turn, each for the result of the one before.
func exactAndQuantized(w *world) {
	const count = 5001
	host := noise(4<<8|uint64(w.Rank()), 8*count, elem.Float32)
	ops := func(arena tutti.Buffer) []tutti.Op {
		view := viewsOf(arena, elem.Float32)
		a, b := view(0, count), view(4*count, count)
		return []tutti.Op{tutti.AllReduce(a, a, tutti.Sum), tutti.AllReduce(b, a, tutti.Avg).Quantized(8).WithErrorFeedback(), tutti.AllReduce(a, a, tutti.Max)}
	}
	arena := w.upload(w.alloc(len(host)), host)
	w.must(w.Do(w.ctx, ops(tutti.BufferOf(host))...), w.enqueue(ops(arena)...).Wait(w.ctx))
	w.same(arena, host, "three in a row")
}

func TestOneCallCanBeExactAndQuantized(t *testing.T) { onFakes(t, "ab", exactAndQuantized) }
func TestExactAndQuantizedOnAGPU(t *testing.T)       { onAGPU(t, "ab", exactAndQuantized) }

// quantizedMismatch has rank 1 leave out the error feedback, with which a lone host takes another path.
func quantizedMismatch(w *world) {
	arena, step := w.alloc(1<<20), w.newLatch()
	w.sum(arena, 1)
	q := quantizedCall{kind: "AllReduce", typ: elem.Float32, bits: 8, count: 1000, feedback: w.Rank() != 1}
	request := w.enqueue(q.op(arena, w.Rank(), w.Size()))
	w.follow(step)
	err := request.Wait(w.ctx)
	w.want(err, tutti.ErrMismatch)
	if !strings.Contains(err.Error(), "8 bits with error feedback") {
		w.Error("got", err)
	}
	w.staysHeld(step)
	w.meet("failed")
	w.Revoke()
	w.goesOn(step)
	if !q.feedback { // otherwise the source is undefined now
		w.holds(arena.Slice(0, 256+4*q.count), byte(w.Size()))
	}
}

func TestRanksThatQuantizeDifferentlyMismatch(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, quantizedMismatch) })
	}
}

func TestAQuantizedMismatchOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aa", "aa apart", "ab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, quantizedMismatch) })
	}
}

// Each of these sends runs that are just long enough for GPUDirect.
var directCalls = []quantizedCall{
	{kind: "AllReduce", typ: elem.BFloat16, bits: 8, count: 500_001, reduction: 1, seed: 4},
	{kind: "ReduceScatter", typ: elem.Float32, bits: 4, count: 240_001, feedback: true, shift: 4, seed: 4},
}

func TestGPUDirectMovesOnlyTheBlocks(t *testing.T) {
	onFabric(t, "aabb", dgxWith(true, false), func(w *world) {
		arena := w.alloc(8 << 20)
		w.largeSums() // which makes the links
		directBytes := func(q quantizedCall) int {
			before := w.fake.fabricHost.GPUBytes()
			w.meet(fmt.Sprint("counted", q.count))
			w.compareQuantized(q, arena, byEnqueue, w.Comm)
			w.meet(fmt.Sprint("reduced", q.count))
			return int(w.fake.fabricHost.GPUBytes() - before)
		}
		// A host sends and receives the whole buffer once in an AllReduce, and its peers' two blocks in a ReduceScatter.
		allReduce, reduceScatter := directCalls[0], directCalls[1]
		if got, want := directBytes(allReduce), 2*quant.Bits(8).Size(allReduce.count); got != want {
			w.Errorf("an AllReduce moved %d bytes directly, want %d", got, want)
		}
		if got, want := directBytes(reduceScatter), 4*quant.Bits(4).Size(reduceScatter.count); got != want {
			w.Errorf("a ReduceScatter moved %d bytes directly, want %d", got, want)
		}
	})
}

func TestBlocksReachTheGPUWhenALinkFallsBackToTCPInTheMiddleOfAPlan(t *testing.T) {
	for _, q := range directCalls {
		var faults fault.Set
		reset := fault.Reset(fault.RDMA).Nth(2) // the first data, after its RTS
		onFabric(t, "abc", dgxWith(true, false), func(w *world) {
			reference := w.child(tutti.WithTransports("tcp"))
			w.must(w.Do(w.ctx, tutti.AllToAll(make([]byte, 3<<20), make([]byte, 3<<20)))) // which makes all links
			w.meet("ready")
			if w.Rank() == 0 {
				w.must(faults.Arm(reset, fault.Refuse(fault.RDMA)))
			}
			w.meet("armed")
			w.compareQuantized(q, w.alloc(8<<20), byEnqueue, reference)
		}, tutti.WithFaults(&faults), tutti.WithRDMADevices("mlx5_7"))
		if faults.Hits(reset) == 0 {
			t.Errorf("no fault struck the %s", q.kind)
		}
	}
}
