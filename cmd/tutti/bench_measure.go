package main

import (
	"bytes"
	"cmp"
	"context"
	"runtime"
	"time"

	"github.com/tutti-ccl/tutti"
)

// trial is one size of a benchmark, on one rank.
type trial struct {
	*bench
	count    int // elements in a block
	dst, src []byte
	original []byte       // what --rewrite copies to src, or nil
	buffers  [2]*buffer   // of dst and src
	ops      [][]tutti.Op // by root
	calls    int          // in the latest batch
}

// measure times the collective at one size, and checks its result.
func (b *bench) measure(ctx context.Context, size int) (_ result, err error) {
	runtime.GC() // the last size's buffers should not be collected on this one's time
	t, err := b.newTrial(size)
	if err != nil {
		return result{}, err
	}
	defer func() { err = cmp.Or(err, b.free(t.dst), b.free(t.src)) }()
	for i, host := range [][]byte{t.dst, t.src} {
		if t.buffers[i], err = newBuffer(b.device, host); err != nil {
			return result{}, err
		}
		defer func() { err = cmp.Or(err, t.buffers[i].free()) }()
	}
	t.makeOps()
	// Warm up, doubling until a batch is long enough to tell how many calls fill the time.
	calls, seconds := 1, 0.0
	for seconds < b.duration.Seconds()/4 && calls < 1<<30 {
		calls *= 2
		if seconds, err = t.time(ctx, calls, t.ops); err != nil {
			return result{}, err
		}
	}
	calls = max(3, int(b.duration.Seconds()/seconds*float64(calls)))
	clear(t.dst)
	if err = t.buffers[0].upload(); err == nil {
		seconds, err = t.time(ctx, calls, t.ops)
	}
	if b.rewrite && err == nil {
		var rewriting float64
		rewriting, err = t.time(ctx, calls, nil)
		seconds = max(seconds-rewriting, float64(calls)*1e-9) // noise can hide a call that is much shorter than its rewriting
	}
	err = cmp.Or(err, t.buffers[0].download())
	if err != nil {
		return result{}, err
	}
	wrong := []int{t.wrong()}
	if err := b.comm.Do(ctx, tutti.AllReduce(wrong, wrong, tutti.Sum)); err != nil {
		return result{}, err
	}

	seconds /= float64(calls)
	size = max(len(t.dst), len(t.src))
	bandwidth := float64(size) / seconds / 1e9
	return result{
		Bytes: size, Count: size / b.element.size, Microseconds: seconds * 1e6, Wrong: wrong[0],
		AlgorithmGBps: bandwidth, BusGBps: bandwidth * b.collective.busFactor(float64(b.comm.Size())),
	}, nil
}

// allocate returns host memory of the kind that the flags ask for.
func (b *bench) allocate(size int) ([]byte, error) {
	if b.shareable && size > 0 {
		return tutti.Alloc[byte](size)
	}
	return make([]byte, size), nil
}

func (b *bench) free(memory []byte) error {
	if b.shareable && len(memory) > 0 {
		return tutti.Free(memory)
	}
	return nil
}

func (b *bench) newTrial(size int) (t *trial, err error) {
	rank, ranks := b.comm.Rank(), b.comm.Size()
	dstBlocks, srcBlocks := b.collective.blocks(ranks)
	t = &trial{bench: b, count: size / b.element.size / max(dstBlocks, srcBlocks)}
	if size > 0 {
		t.count = max(t.count, 1)
	}
	if t.dst, err = b.allocate(dstBlocks * t.count * b.element.size); err != nil {
		return nil, err
	}
	if t.src, err = b.allocate(srcBlocks * t.count * b.element.size); err != nil {
		return nil, err
	}
	for i := range srcBlocks {
		pattern := t.pattern(func(position int) int { return t.input(rank, i, position) })
		for block := t.block(t.src, i); len(block) > 0; {
			block = block[copy(block, pattern):]
		}
	}
	if b.rewrite {
		t.original = bytes.Clone(t.src)
	}
	return t, nil
}

func (t *trial) makeOps() {
	roots := 1
	if t.collective.rooted {
		roots = t.comm.Size()
	}
	for root := range roots {
		ops := t.collective.ops(t.element.view(t.buffers[0]), t.element.view(t.buffers[1]), root, t.comm)
		if t.quantized != 0 {
			ops[0] = ops[0].Quantized(t.quantized)
		}
		t.ops = append(t.ops, ops)
	}
}

// time returns the seconds that the slowest rank takes for that many calls.
// The calls take some lists of operations in turn. With no lists, it times only the rewriting of the source.
func (t *trial) time(ctx context.Context, calls int, lists [][]tutti.Op) (float64, error) {
	if err := t.comm.Do(ctx, tutti.Barrier()); err != nil {
		return 0, err
	}
	began, next := time.Now(), 0
	for range calls {
		if t.rewrite {
			copy(t.src, t.original)
		}
		if lists == nil {
			continue
		}
		if err := t.comm.Do(ctx, lists[next]...); err != nil {
			return 0, err
		}
		if next++; next == len(lists) {
			next = 0
		}
	}
	t.calls = calls
	seconds := []float64{time.Since(began).Seconds()}
	err := t.comm.Do(ctx, tutti.AllReduce(seconds, seconds, tutti.Max))
	return seconds[0], err
}

// period is the length after which a block's values repeat. Being prime, it shows up misplaced data.
const period = 251

// input returns an element of a rank's source. Only two ranks add to any sum, which keeps it exact in every type.
func (t *trial) input(rank, block, position int) int {
	value := 1 + int(uint32((rank*period+block)*period+position)*2654435761>>30)
	adders := 2
	if t.quantized != 0 { // a block loses nothing if its values are 0 or the largest code
		adders = 1
		value = (1<<(t.quantized-1) - 1) * (value%3 - 1)
	}
	if t.collective.reduces && (rank+position)%t.comm.Size() >= adders {
		return 0
	}
	return value
}

// pattern returns one period of a block's elements.
func (t *trial) pattern(value func(position int) int) (pattern []byte) {
	for position := range period {
		pattern = t.element.append(pattern, value(position))
	}
	return pattern
}

func (t *trial) block(buffer []byte, i int) []byte {
	size := t.count * t.element.size
	return buffer[i*size:][:size]
}

// wrong counts the wrong elements that the last batch left in this rank's destination.
func (t *trial) wrong() (wrong int) {
	rank, ranks, size := t.comm.Rank(), t.comm.Size(), t.element.size
	if t.collective.source == nil || t.collective.toRoot && rank >= t.calls || t.collective.keptByRoot && ranks == 1 {
		return 0
	}
	root := (t.calls - 1) % ranks
	if t.collective.keptByRoot && root == rank { // the call before the last has written the destination
		root = (t.calls - 2) % ranks
	}
	dstBlocks, _ := t.collective.blocks(ranks)
	for i := range dstBlocks {
		from, block := t.collective.source(place{rank: rank, ranks: ranks, root: root, block: i})
		want := t.pattern(func(position int) (sum int) {
			if !t.collective.reduces {
				return t.input(from, block, position)
			}
			for from := range ranks {
				sum += t.input(from, block, position)
			}
			return sum
		})
		for got := t.block(t.dst, i); len(got) > 0; got = got[min(len(got), len(want)):] {
			n := min(len(got), len(want))
			for at := 0; at < n && !bytes.Equal(got[at:n], want[at:n]); at += size {
				if !bytes.Equal(got[at:at+size], want[at:at+size]) {
					wrong++
				}
			}
		}
	}
	return wrong
}
