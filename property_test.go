package tutti_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
)

// collective says where a collective's data goes.
type collective struct {
	name                                            string
	srcBlocks, dstBlocks, fromRoot, toRoot, reduces bool
}

var collectives = []collective{
	{name: "AllReduce", reduces: true},
	{name: "Reduce", reduces: true, toRoot: true},
	{name: "Broadcast", fromRoot: true},
	{name: "ReduceScatter", reduces: true, srcBlocks: true},
	{name: "ReduceScatterV", reduces: true, srcBlocks: true},
	{name: "AllGather", dstBlocks: true},
	{name: "AllGatherV", dstBlocks: true},
	{name: "AllToAll", srcBlocks: true, dstBlocks: true},
	{name: "AllToAllV", srcBlocks: true, dstBlocks: true},
	{name: "Gather", dstBlocks: true, toRoot: true},
	{name: "GatherV", dstBlocks: true, toRoot: true},
	{name: "Scatter", srcBlocks: true, fromRoot: true},
	{name: "ScatterV", srcBlocks: true, fromRoot: true},
}

// trial is one collective on all ranks.
type trial struct {
	collective
	typ            elementType
	reduction      tutti.Reduction
	count, root    int
	inPlace, async bool
	allocate       func(size int) []byte // nil for ordinary memory

	dst, src []buffer
	inputs   []buffer // the sources as they were
}

// buffer lies at any alignment, between bytes that must not change.
type buffer struct {
	memory          []byte
	start, end      int
	counts, offsets []int
	size            int
}

func (b buffer) block(i int) []byte {
	return b.memory[b.start+b.offset(i)*b.size:][:b.counts[i]*b.size]
}

func (b buffer) offset(i int) (offset int) {
	if b.offsets != nil {
		return b.offsets[i]
	}
	for _, count := range b.counts[:i] {
		offset += count
	}
	return offset
}

// part returns block i as a buffer of its own.
func (b buffer) part(i int) buffer {
	b.start += b.offset(i) * b.size
	b.end, b.counts, b.offsets = b.start+b.counts[i]*b.size, b.counts[i:i+1], nil
	return b
}

func (b buffer) clone() buffer {
	b.memory = bytes.Clone(b.memory)
	return b
}

func (t *trial) varied() bool { return strings.HasSuffix(t.name, "V") }

// between returns the number of elements that go from one rank to another.
func (t *trial) between(from, to int) int {
	switch {
	case !t.varied():
		return t.count
	case !t.srcBlocks:
		to = 0
	case !t.dstBlocks:
		from = 0
	case !t.inPlace:
		from *= 2
	}
	return t.count * ((from + to + t.root) % 4) / 3
}

func (t *trial) newBuffer(blocks bool, rank, ranks int, count func(peer int) int, random *rand.Rand) buffer {
	b := buffer{size: t.typ.size, start: 8 + random.IntN(2)*random.IntN(64), counts: []int{count(rank)}}
	length := count(rank)
	if blocks {
		b.counts, length = make([]int, ranks), 0
		if t.varied() && random.IntN(2) == 0 {
			b.offsets = make([]int, ranks)
		}
		for _, peer := range random.Perm(ranks) {
			if b.offsets != nil {
				length += random.IntN(3)
				b.offsets[peer] = length
			}
			b.counts[peer] = count(peer)
			length += count(peer)
		}
	}
	b.end = b.start + length*b.size
	b.memory = bytes.Repeat([]byte{0xa5}, b.end+64)
	if t.allocate != nil {
		b.memory = append(t.allocate(len(b.memory))[:0], b.memory...)
	}
	t.typ.fill(b.memory[b.start:b.end], random)
	return b
}

func (t *trial) prepare(ranks int, random *rand.Rand) {
	for rank := range ranks {
		dst := t.newBuffer(t.dstBlocks, rank, ranks, func(peer int) int { return t.between(peer, rank) }, random)
		src := t.newBuffer(t.srcBlocks, rank, ranks, func(peer int) int { return t.between(rank, peer) }, random)
		switch {
		case !t.inPlace:
		case t.srcBlocks == t.dstBlocks:
			dst = src
		case t.srcBlocks:
			dst = src.part(rank)
		default:
			src = dst.part(rank)
		}
		t.dst, t.src, t.inputs = append(t.dst, dst), append(t.src, src), append(t.inputs, src.clone())
	}
}

func (t *trial) op(rank int) tutti.Op {
	d, s, r := t.dst[rank], t.src[rank], t.reduction
	dst, src := t.typ.view(d.memory[d.start:d.end]), t.typ.view(s.memory[s.start:s.end])
	if r == scaled {
		r = tutti.ScaledSum(factorOf(rank))
	}
	return map[string]tutti.Op{
		"AllReduce":      tutti.AllReduce(dst, src, r),
		"Reduce":         tutti.Reduce(dst, src, r, t.root),
		"Broadcast":      tutti.Broadcast(dst, src, t.root),
		"ReduceScatter":  tutti.ReduceScatter(dst, src, r),
		"ReduceScatterV": tutti.ReduceScatterV(dst, src, s.counts, s.offsets, r),
		"AllGather":      tutti.AllGather(dst, src),
		"AllGatherV":     tutti.AllGatherV(dst, src, d.counts, d.offsets),
		"AllToAll":       tutti.AllToAll(dst, src),
		"AllToAllV":      tutti.AllToAllV(dst, src, d.counts, d.offsets, s.counts, s.offsets),
		"Gather":         tutti.Gather(dst, src, t.root),
		"GatherV":        tutti.GatherV(dst, src, d.counts, d.offsets, t.root),
		"Scatter":        tutti.Scatter(dst, src, t.root),
		"ScatterV":       tutti.ScatterV(dst, src, s.counts, s.offsets, t.root),
	}[t.name]
}

// sent returns what one rank's source held for another.
func (t *trial) sent(from, to int) []byte {
	if !t.srcBlocks {
		to = 0
	}
	return t.inputs[from].block(to)
}

func (t *trial) runRank(ctx context.Context, c *tutti.Comm) (err error) {
	rank := c.Rank()
	got, want := t.dst[rank], t.dst[rank].clone()
	if t.async && rank%2 == 0 {
		err = c.Start(ctx, t.op(rank)).Wait(ctx)
	} else {
		err = c.Do(ctx, t.op(rank))
	}
	switch {
	case err != nil:
		return err
	case t.toRoot && rank != t.root:
	case t.reduces:
		if err := t.checkReduced(rank); err != nil {
			return err
		}
		copy(want.block(0), got.block(0))
	case t.dstBlocks:
		for from := range c.Size() {
			copy(want.block(from), t.sent(from, rank))
		}
	default:
		copy(want.block(0), t.sent(t.root, rank))
	}
	if !bytes.Equal(got.memory, want.memory) {
		return fmt.Errorf("rank %d has wrong bytes in or around dst", rank)
	}
	if !t.inPlace && !bytes.Equal(t.src[rank].memory, t.inputs[rank].memory) {
		return fmt.Errorf("rank %d had its src changed", rank)
	}
	return nil
}

func (t *trial) checkReduced(rank int) error {
	got, size := t.dst[rank].block(0), t.typ.size
	inputs := make([][]byte, len(t.src))
	for at := 0; at < len(got); at += size {
		for from := range inputs {
			inputs[from] = t.sent(from, rank)[at:][:size]
		}
		if !t.typ.isReduction(got[at:][:size], t.reduction, inputs) {
			return fmt.Errorf("rank %d: element %d is %x, from %x", rank, at/size, got[at:][:size], inputs)
		}
	}
	return nil
}

// run can repeat the trial, since a call that has been planned before may take another way.
func (t trial) run(ctx context.Context, g group, random *rand.Rand, times int) error {
	t.root, t.inPlace, t.async = random.IntN(len(g)), random.IntN(2) == 0, random.IntN(4) == 0
	for range times {
		t.dst, t.src, t.inputs = nil, nil, nil
		t.prepare(len(g), random)
		err := errors.Join(g.each(func(c *tutti.Comm) error { return t.runRank(ctx, c) })...)
		for _, dst := range t.dst {
			if err == nil && t.name == "AllReduce" && !bytes.Equal(dst.block(0), t.dst[0].block(0)) {
				err = errors.New("ranks got different bits")
			}
		}
		if err != nil {
			return fmt.Errorf("%s of %d %s, %v, root %d, in place %v: %w", t.name, t.count, t.typ.name, t.reduction, t.root, t.inPlace, err)
		}
	}
	return nil
}

func seeded(t *testing.T) *rand.Rand {
	var seed [32]byte
	for i, b := range []byte(t.Name()) {
		seed[i%len(seed)] ^= b
	}
	return rand.New(rand.NewChaCha8(seed))
}

// The seed is the subtest's name, so -run replays a failure.
func TestEveryOperationTypeAlgorithmAndTransportMatchesTheReference(t *testing.T) {
	for _, l := range []layout{"a", "aa", "aaaaa", "ab", "abcde", "ababb", "abbbb"} {
		for i, algorithm := range []string{"auto", "direct", "tree", "slices", "grid", "chain"} {
			if testing.Short() && (i+len(l))%3 != int(l[len(l)-1])%3 {
				continue
			}
			t.Run(fmt.Sprint(l, "/", algorithm), func(t *testing.T) {
				t.Parallel()
				ctx, random := bounded(t), seeded(t)
				g := l.start(t, tutti.WithAlgorithm(algorithm), tutti.WithChunkSize([]int{0, 200, 48}[(i+len(l))%3]))
				for _, c := range collectives {
					for _, typ := range elementTypes {
						reductions := typ.reductions()
						if c.name != "AllReduce" {
							reductions = reductions[random.IntN(len(reductions)):][:1]
						}
						for _, r := range reductions {
							count := []int{random.IntN(len(l) + 1), 1 + 2*random.IntN(20), random.IntN(200)}[random.IntN(3)]
							must(t, trial{collective: c, typ: typ, reduction: r, count: count}.run(ctx, g, random, 1+random.IntN(2)))
						}
					}
				}
			})
		}
	}
}

func TestMessagesOfManyChunksMatchTheReference(t *testing.T) {
	overEachTransport(t, func(t *testing.T, l layout) {
		ctx, random, g := bounded(t), seeded(t), l.start(t)
		for _, c := range collectives {
			typ := elementTypes[10] // float64, for many bytes in few elements
			must(t, trial{collective: c, typ: typ, reduction: tutti.Sum, count: 70_001 + random.IntN(20_000)}.run(ctx, g, random, 1))
		}
		// Past the size from which results bypass the cache.
		must(t, g.each(func(c *tutti.Comm) error { return sum(ctx, c, 2<<20+3) })...)
	})
}

func TestSingleCopyGivesTheStagingBuffersBits(t *testing.T) {
	for _, l := range []layout{"aa", "aaa", "aab"} {
		ctx, random, results := bounded(t), seeded(t), make(map[bool][]float32)
		for _, on := range []bool{false, true} {
			g := l.start(t, tutti.WithSingleCopy(on))
			for _, c := range collectives {
				must(t, trial{collective: c, typ: elementTypes[10], reduction: tutti.Sum, count: 2048 << random.IntN(6)}.run(ctx, g, random, 1))
			}
			must(t, g.each(func(c *tutti.Comm) error {
				data, own := make([]float32, 100_000), rand.New(rand.NewPCG(uint64(c.Rank()), 0))
				for i := range data {
					data[i] = own.Float32()
				}
				if c.Rank() == 0 {
					results[on] = data
				}
				return c.Do(ctx, tutti.AllReduce(data, data, tutti.Avg))
			})...)
		}
		if !slices.Equal(results[false], results[true]) {
			t.Errorf("%s: the bits differ", l)
		}
	}
}
