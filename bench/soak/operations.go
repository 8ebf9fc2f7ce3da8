package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/tutti-ccl/tutti"
)

// trial is an operation on fresh buffers, and what checks them after it.
type trial struct {
	ops   []tutti.Op
	check func() error
	free  func() // gives back its shareable memory, once it has ended
}

// operate runs a few random operations, and checks them.
func (w *worker) operate(ctx context.Context, c *tutti.Comm, random *rand.Rand) error {
	var trials []trial
	for range 1 + random.IntN(4) {
		trials = append(trials, pick(random, trialMakers...)(c, random))
	}
	var errs []error
	if random.IntN(2) == 0 {
		var ops []tutti.Op
		for _, t := range trials {
			ops = append(ops, t.ops...)
		}
		w.report.Counts["operations by Do"] += len(ops)
		errs = slices.Repeat([]error{c.Do(ctx, ops...)}, len(trials))
	} else {
		var requests []*tutti.Request
		for _, t := range trials {
			w.report.Counts["operations by Start"] += len(t.ops)
			requests = append(requests, c.Start(ctx, t.ops...))
		}
		for _, r := range requests {
			errs = append(errs, r.Wait(ctx))
		}
	}
	for i, t := range trials {
		if errs[i] == nil {
			must(t.check())
		}
		t.free()
	}
	return errors.Join(slices.Compact(errs)...)
}

var trialMakers = []func(*tutti.Comm, *rand.Rand) trial{
	plain[int], plain[int8], plain[int16], plain[int32], plain[int64], plain[uint8], plain[uint16], plain[uint32], plain[uint64],
	plain[float32], plain[float64],
	narrow(tutti.ToFloat16), narrow(tutti.ToBFloat16), narrow(tutti.ToFloat8E4M3), narrow(tutti.ToFloat8E5M2),
}

func plain[E tutti.Element](c *tutti.Comm, random *rand.Rand) trial {
	return newTrial(c, random, func(x float32) E { return E(x) })
}

func narrow[E tutti.Element](convert func(float32) E) func(*tutti.Comm, *rand.Rand) trial {
	return func(c *tutti.Comm, random *rand.Rand) trial { return newTrial(c, random, convert) }
}

const (
	period    = 509     // after which a block's values repeat; being prime, it shows up misplaced data
	poison    = 12      // exact in every type, and never a result
	mostCount = 1 << 20 // elements in a buffer
)

// inputs makes the blocks of one operation. Values are from 0 to 4, and only two ranks add to any sum, which keeps it exact in every type.
type inputs[E tutti.Element] struct {
	salt      uint64
	ranks     int
	reduction tutti.Reduction
	convert   func(float32) E
}

func (in inputs[E]) value(from, to, position int) int {
	if in.reduction == tutti.Sum && (from+position)%in.ranks >= 2 {
		return 0
	}
	return 1 + int(rand.NewPCG(in.salt, uint64((from*workers+to)*period+position)).Uint64()%4)
}

func (in inputs[E]) tile(count int, value func(position int) int) []E {
	block := make([]E, count)
	for i := range min(count, period) {
		block[i] = in.convert(float32(value(i)))
	}
	for done := period; done < count; done *= 2 {
		copy(block[done:], block[:done])
	}
	return block
}

func (in inputs[E]) block(from, to, count int) []E {
	return in.tile(count, func(position int) int { return in.value(from, to, position) })
}

func (in inputs[E]) reduced(to, count int) []E {
	return in.tile(count, func(position int) int {
		result := in.value(0, to, position)
		for from := 1; from < in.ranks; from++ {
			switch x := in.value(from, to, position); in.reduction {
			case tutti.Sum:
				result += x
			case tutti.Min:
				result = min(result, x)
			default:
				result = max(result, x)
			}
		}
		return result
	})
}

// each joins one block for each rank.
func (in inputs[E]) each(block func(rank int) []E) (all []E) {
	for rank := range in.ranks {
		all = append(all, block(rank)...)
	}
	return all
}

func newTrial[E tutti.Element](c *tutti.Comm, random *rand.Rand, convert func(float32) E) trial {
	rank, ranks := c.Rank(), c.Size()
	in := inputs[E]{random.Uint64(), ranks, pick(random, tutti.Sum, tutti.Sum, tutti.Min, tutti.Max), convert}
	root, shift, tag := random.IntN(ranks), random.IntN(ranks), random.IntN(2)
	count := int(math.Pow(mostCount, random.Float64())) - 1
	uneven := random.IntN(2) == 0 // the V form, where there is one
	counts := slices.Repeat([]int{count / ranks}, ranks)
	for i := range counts {
		if uneven {
			counts[i] = random.IntN(counts[i] + 1)
		}
	}

	var src, want []E
	var even, v func(dst, src tutti.Buffer) tutti.Op
	var more []tutti.Op
	type buffer = tutti.Buffer
	kind := pick(random, "AllReduce", "AllReduce in place", "Reduce", "Broadcast", "ReduceScatter",
		"AllGather", "Gather", "Scatter", "AllToAll", "Send/Recv", "Barrier")
	switch kind {
	case "AllReduce", "AllReduce in place":
		src = in.block(rank, 0, count)
		want = in.reduced(0, count)
		even = func(d, s buffer) tutti.Op { return tutti.AllReduce(d, s, in.reduction) }
	case "Reduce":
		src = in.block(rank, 0, count)
		want = in.reduced(0, count)
		even = func(d, s buffer) tutti.Op { return tutti.Reduce(d, s, in.reduction, root) }
	case "Broadcast":
		src = in.block(rank, 0, count)
		want = in.block(root, 0, count)
		even = func(d, s buffer) tutti.Op { return tutti.Broadcast(d, s, root) }
	case "ReduceScatter":
		src = in.each(func(to int) []E { return in.block(rank, to, counts[to]) })
		want = in.reduced(rank, counts[rank])
		even = func(d, s buffer) tutti.Op { return tutti.ReduceScatter(d, s, in.reduction) }
		v = func(d, s buffer) tutti.Op { return tutti.ReduceScatterV(d, s, counts, nil, in.reduction) }
	case "AllGather":
		src = in.block(rank, 0, counts[rank])
		want = in.each(func(from int) []E { return in.block(from, 0, counts[from]) })
		even = tutti.AllGather[buffer]
		v = func(d, s buffer) tutti.Op { return tutti.AllGatherV(d, s, counts, nil) }
	case "Gather":
		src = in.block(rank, 0, counts[rank])
		want = in.each(func(from int) []E { return in.block(from, 0, counts[from]) })
		even = func(d, s buffer) tutti.Op { return tutti.Gather(d, s, root) }
		v = func(d, s buffer) tutti.Op { return tutti.GatherV(d, s, counts, nil, root) }
	case "Scatter":
		src = in.each(func(to int) []E { return in.block(rank, to, counts[to]) })
		want = in.block(root, rank, counts[rank])
		even = func(d, s buffer) tutti.Op { return tutti.Scatter(d, s, root) }
		v = func(d, s buffer) tutti.Op { return tutti.ScatterV(d, s, counts, nil, root) }
	case "AllToAll":
		counts = slices.Concat(counts[rank:], counts[:rank]) // so that both ranks of a pair have the same
		src = in.each(func(to int) []E { return in.block(rank, to, counts[to]) })
		want = in.each(func(from int) []E { return in.block(from, rank, counts[from]) })
		even = tutti.AllToAll[buffer]
		v = func(d, s buffer) tutti.Op { return tutti.AllToAllV(d, s, counts, nil, counts, nil) }
	case "Send/Recv":
		from := (rank + ranks - shift) % ranks
		src = in.block(rank, 0, count)
		want = in.block(from, 0, count)
		even = func(d, _ buffer) tutti.Op { return tutti.Recv(d, from, tag) }
		more = []tutti.Op{tutti.Send(tutti.BufferOf(src), (rank+shift)%ranks, tag)}
	case "Barrier":
		even = func(_, _ buffer) tutti.Op { return tutti.Barrier() }
	}

	dst, original := slices.Repeat([]E{convert(poison)}, len(want)), slices.Clone(src)
	var memory shareableMemory[E]
	// Of the calls on shareable memory, some have a rank that keeps to ordinary memory.
	if shares, ordinaryRank := random.IntN(2) == 0, random.IntN(4*ranks); shares && rank != ordinaryRank {
		dst, src = memory.copyOf(dst), memory.copyOf(src)
	}
	switch {
	case kind == "AllReduce in place":
		dst, original = src, want
	case (kind == "Reduce" || kind == "Gather") && rank != root:
		want = slices.Clone(dst)
	}
	op := even
	if uneven && v != nil {
		op = v
		kind += "V"
	}
	return trial{append(more, op(tutti.BufferOf(dst), tutti.BufferOf(src))), func() error {
		what := fmt.Sprintf("%s of %T with %v and root %d, on rank %d of %d", kind, dst, in.reduction, root, rank, ranks)
		return errors.Join(compare("the result of "+what, dst, want), compare("the source of "+what, src, original))
	}, memory.free}
}

// shareableMemory is the allocations of one trial.
type shareableMemory[E tutti.Element] [][]E

func (m *shareableMemory[E]) copyOf(data []E) []E {
	if len(data) == 0 {
		return data
	}
	allocation, err := tutti.Alloc[E](len(data))
	must(err)
	*m = append(*m, allocation)
	return append(allocation[:0], data...)
}

func (m *shareableMemory[E]) free() {
	for _, allocation := range *m {
		must(tutti.Free(allocation))
	}
}

func compare[E comparable](what string, got, want []E) error {
	for i := range want {
		if got[i] != want[i] {
			return fmt.Errorf("wrong value in %s: element %d of %d is %v, want %v", what, i, len(want), got[i], want[i])
		}
	}
	return nil
}
