package tutti_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
)

// These tests look at the whole process's mappings, so they do not run in parallel with others.

func shareable[E tutti.Element](t *testing.T, length int) []E {
	memory, err := tutti.Alloc[E](length)
	must(t, err)
	t.Cleanup(func() { _ = tutti.Free(memory) }) // unless the test has
	return memory
}

var peerMapping = regexp.MustCompile(`(?s) r--s [^\n]*memfd:tutti.*?\nRss: +(\d+) kB`)

// peerMappings returns how many allocations the ranks have mapped from each other, and how many KiB of memory those hold.
func peerMappings(t *testing.T) (count, resident int) {
	maps, err := os.ReadFile("/proc/self/smaps")
	must(t, err)
	for _, match := range peerMapping.FindAllSubmatch(maps, -1) {
		size, _ := strconv.Atoi(string(match[1]))
		count, resident = count+1, resident+size
	}
	return count, resident
}

func TestCollectivesOnShareableMemoryMatchTheReference(t *testing.T) {
	layouts, passes := []layout{"aa", "aaa", "aabb", "abbab"}, 2
	if testing.Short() {
		layouts, passes = layouts[:1], 1
	}
	for _, l := range layouts {
		t.Run(string(l), func(t *testing.T) {
			ctx, random, g := bounded(t), seeded(t), l.start(t)
			arena := shareable[byte](t, 48<<20)
			for _, c := range slices.Repeat(collectives, passes) {
				typ := elementTypes[random.IntN(len(elementTypes))]
				reductions := typ.reductions()
				size := []int{3 << 10, 70 << 10, 70 << 10}[random.IntN(3)] + random.IntN(100)
				free, mixes := arena, random.IntN(4) == 0
				allocate := func(size int) (memory []byte) {
					switch choice := random.IntN(8); {
					case choice == 0 && mixes:
						return make([]byte, size)
					case choice == 1:
						return shareable[byte](t, size)
					}
					memory, free = free[:size], free[size:]
					return memory
				}
				trial := trial{collective: c, typ: typ, reduction: reductions[random.IntN(len(reductions))], count: size / typ.size, allocate: allocate}
				must(t, trial.run(ctx, g, random, 2))
			}
			if count, _ := peerMappings(t); count == 0 {
				t.Error("no call was zero-copy")
			}
			must(t, g.each((*tutti.Comm).Close)...)
			if count, _ := peerMappings(t); count != 0 {
				t.Errorf("%d mappings are left", count)
			}
		})
	}
}

// A rank overwrites its buffers as soon as its call returns, and some calls mix kinds of memory or work in place on one rank only.
func TestShareableMemoryGivesTheBitsOfOrdinaryMemory(t *testing.T) {
	const most = 9<<20/4 + 5 // past the size from which results bypass the cache
	for _, l := range []layout{"aa", "aaa", "aab"} {
		ctx, g := bounded(t), l.start(t)
		buffers := converted(g, func(*tutti.Comm) []float32 { return shareable[float32](t, 2*most) })
		must(t, g.each(func(c *tutti.Comm) error {
			common, own := rand.New(rand.NewPCG(1, 0)), rand.New(rand.NewPCG(2, uint64(c.Rank())))
			values, want := make([]float32, most+100), make([]float32, most)
			for i := range values {
				values[i] = own.Float32()
			}
			for i := 0; i < 6 || i < 60 && !testing.Short(); i++ {
				count := max(most>>common.IntN(14), 1)
				input, reduction := values[i:][:count], []tutti.Reduction{tutti.Sum, tutti.Avg, tutti.ScaledSum(own.Float64())}[i%3]
				src, dst := buffers[c.Rank()][:count], buffers[c.Rank()][most:][:count]
				switch own.IntN(10) {
				case 0:
					src = make([]float32, count)
				case 1, 2, 3:
					dst = src
				}
				copy(src, input)
				if err := c.Do(ctx, tutti.AllReduce(want[:count], input, reduction)); err != nil {
					return err
				}
				if err := c.Do(ctx, tutti.AllReduce(dst, src, reduction)); err != nil {
					return err
				}
				same := slices.Equal(dst, want[:count])
				clear(src)
				clear(dst)
				if !same {
					return fmt.Errorf("%s: call %d, of %d elements, has other bits on rank %d", l, i, count, c.Rank())
				}
			}
			return nil
		})...)
	}
}

func TestFreedMemoryIsNotKeptOrReadByPeers(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	for round := range byte(50) {
		buffers := [][]byte{shareable[byte](t, 1<<20), shareable[byte](t, 1<<20)}
		must(t, g.each(func(c *tutti.Comm) error {
			own := buffers[c.Rank()]
			copy(own, bytes.Repeat([]byte{round}, len(own)))
			if err := c.Do(ctx, tutti.AllReduce(own, own, tutti.Sum)); err != nil || bytes.Count(own, []byte{2 * round}) == len(own) {
				return err
			}
			return fmt.Errorf("round %d is wrong", round)
		})...)
		if _, resident := peerMappings(t); resident == 0 {
			t.Fatal("the call was not zero-copy")
		}
		must(t, tutti.Free(buffers[0]), tutti.Free(buffers[1]))
	}
	if count, resident := peerMappings(t); count > 10 || resident > 0 {
		t.Errorf("%d mappings are left, with %d KiB", count, resident)
	}
}

func TestARankThatLeavesIsNotKeptMappedByItsPeers(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t)
	buffers := [][]byte{shareable[byte](t, 1<<20), shareable[byte](t, 1<<20)}
	must(t, g.each(func(c *tutti.Comm) error {
		return c.Do(ctx, tutti.AllReduce(buffers[c.Rank()], buffers[c.Rank()], tutti.Sum))
	})...)
	must(t, g[1].Close())
	for count, _ := peerMappings(t); count > 0; count, _ = peerMappings(t) {
		must(t, ctx.Err())
		time.Sleep(time.Millisecond)
	}
	must(t, g[0].Err())
}

func TestZeroCopyResumesAfterAShortageOfDescriptors(t *testing.T) {
	ctx, g := bounded(t), layout("aa").start(t, tutti.WithLogLevel(slog.LevelError))
	buffers := [][]byte{shareable[byte](t, 1<<20), shareable[byte](t, 1<<20)}
	call := func() []error {
		return g.each(func(c *tutti.Comm) error { return c.Do(ctx, tutti.Broadcast(buffers[c.Rank()], buffers[0], 0)) })
	}
	buffers[0][7] = 7
	var limit syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
	errs := call()
	must(t, append(errs, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))...)
	if count, _ := peerMappings(t); count != 0 || buffers[1][7] != 7 {
		t.Fatalf("during the shortage, there are %d mappings and the byte is %d", count, buffers[1][7])
	}
	for range 10 {
		must(t, call()...)
	}
	if count, _ := peerMappings(t); count == 0 {
		t.Error("the calls are still staged")
	}
}

func TestMismatchesOnShareableMemoryAreErrors(t *testing.T) {
	const count = 100_000
	for _, odd := range []func([]float32) tutti.Op{
		func(b []float32) tutti.Op { return tutti.AllReduce(b[1:], b[1:], tutti.Sum) },
		func(b []float32) tutti.Op { return tutti.AllReduce(b[:2], b[:2], tutti.Sum) },
		func(b []float32) tutti.Op { return tutti.AllReduce(b, b, tutti.Max) },
		func(b []float32) tutti.Op { return tutti.Broadcast(b, b, 0) },
	} {
		ctx := bounded(t)
		buffers := [][]float32{shareable[float32](t, count), shareable[float32](t, count)}
		for _, err := range layout("aa").start(t).each(func(c *tutti.Comm) error {
			if own := buffers[c.Rank()]; c.Rank() == 0 {
				return c.Do(ctx, tutti.AllReduce(own, own, tutti.Sum))
			}
			return c.Do(ctx, odd(buffers[1]))
		}) {
			expect(t, err, tutti.ErrMismatch)
		}
	}
}

func TestACallOnShareableMemoryEndsWithoutItsPausedReader(t *testing.T) {
	g, _ := layout("aa").startFaulty(t, 20*time.Second, fault.Stall(fault.Shm, 0).Rank(1))
	src, dst := shareable[byte](t, 1<<20), shareable[byte](t, 1<<20)
	reading := g[1].Start(bounded(t), tutti.Broadcast(dst, nil, 0))
	expect(t, g[0].Do(within(t, 100*time.Millisecond), tutti.Broadcast(src, src, 0)), context.DeadlineExceeded)
	blames(t, reading.Wait(bounded(t)), 0)
}

func TestAllocAndFreeRefuseBadArguments(t *testing.T) {
	_, err := tutti.Alloc[float32](0)
	expect(t, err, tutti.ErrInvalidArgument, "a length of 0")
	_, err = tutti.Alloc[float32](1 << 44)
	expect(t, err, syscall.ENOMEM, "more than this machine has")
	memory := shareable[float32](t, 8)
	expect(t, tutti.Free(memory[1:]), tutti.ErrInvalidArgument, "did not return")
	must(t, tutti.Free(memory))
	expect(t, tutti.Free(memory), tutti.ErrInvalidArgument, "free already")
}
