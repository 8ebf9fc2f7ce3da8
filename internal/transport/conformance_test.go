package transport_test

import (
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tutti-ccl/tutti/internal/transport"
)

func TestFramesOfEverySizeArriveWholeAndInOrder(t *testing.T) {
	eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
		most := a.MaxPayload()
		sizes := []int{most, most - 1, 0}
		for size := range 300 {
			sizes = append(sizes, size)
		}
		for size := 512; size < most; size *= 2 {
			sizes = append(sizes, size-1, size, size+1)
		}
		(&flow{from: a, to: b, sizes: sizes}).finish(t)
	})
}

// Each size puts the end of a ring at another place in a frame.
func TestRingsWrapAround(t *testing.T) {
	for _, size := range []int{0, 8, 9, 1000, 1024} {
		eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
			(&flow{from: a, to: b, sizes: slices.Repeat([]int{size}, (600<<10)/(size+64))}).finish(t)
		})
	}
}

func TestBothDirectionsFlowAtOnce(t *testing.T) {
	eachPair(t, true, func(t *testing.T, a, b transport.Conn) {
		sizes := func(seed uint64) []int {
			return append(randomSizes(seed, 40, a.MaxPayload()), randomSizes(seed, 2000, min(4<<10, a.MaxPayload()))...)
		}
		there, back := &flow{from: a, to: b, sizes: sizes(1)}, &flow{from: b, to: a, sizes: sizes(2)}
		var thereDone, backDone atomic.Bool
		// An end goes on until the other is done too, since that needs its acknowledgements.
		run := func(out, in *flow, own, other *atomic.Bool) error {
			defer own.Store(true)
			return repeat(func() bool {
				own.Store(out.allReleased() && in.allRead())
				return own.Load() && other.Load()
			}, out.push, in.pull)
		}
		result := make(chan error)
		go func() { result <- run(back, there, &backDone, &thereDone) }()
		check(t, errors.Join(run(there, back, &thereDone, &backDone), <-result))
	})
}

func TestFullConnectionRefusesFramesAndLosesNone(t *testing.T) {
	eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
		f := &flow{from: a, to: b, sizes: slices.Repeat([]int{777}, 1000)}
		for range 100 {
			check(t, f.push())
		}
		if f.sent == 0 || f.sent == len(f.sizes) {
			t.Fatalf("with no reader, it took %d of %d frames", f.sent, len(f.sizes))
		}
		f.finish(t)
	})
}

func TestPeekRepeatsUntilRead(t *testing.T) {
	eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
		if header, _ := b.Peek(); header != nil || b.Err() != nil {
			t.Fatalf("an unused connection gave %v, %v", header, b.Err())
		}
		f := &flow{from: a, to: b, sizes: []int{5, 0, 7}}
		check(t, repeat(func() bool { header, _ := b.Peek(); return header != nil }, f.push))
		for range 3 {
			if header, size := b.Peek(); header == nil || *header != headerOf(0) || size != 5 {
				t.Fatalf("got %v with %d bytes, want the first frame again", header, size)
			}
		}
		f.finish(t)
	})
}

// The reader moves only while the sender is held up, so a payload that is
// released too soon is overwritten before it is read.
func TestReleasedPayloadMayBeOverwritten(t *testing.T) {
	eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
		f := &flow{from: a, to: b, sizes: append([]int{a.MaxPayload(), 1}, randomSizes(3, 30, a.MaxPayload())...)}
		check(t, repeat(f.allReleased, f.push, f.push, f.push, f.pull))
		check(t, repeat(f.allRead, f.pull))
	})
}

func TestDrainThenCloseLosesNothing(t *testing.T) {
	eachPair(t, true, func(t *testing.T, a, b transport.Conn) {
		f := &flow{from: a, to: b, sizes: append(randomSizes(4, 100, min(4<<10, a.MaxPayload())), a.MaxPayload(), 3)}
		check(t, repeat(func() bool { return f.sent == len(f.sizes) }, f.push, f.pull))
		check(t, repeat(func() bool { a.Peek(); return a.Drain() }, f.pull))
		// Data that is unread at Close makes a socket drop what it has not sent.
		check(t, (&flow{from: b, to: a, sizes: []int{1}}).push())
		a.Close()
		check(t, repeat(f.allRead, f.pull))
	})
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	eachPair(t, false, func(t *testing.T, a, b transport.Conn) {
		header, sent, dst := headerOf(1), uint64(0), make([]byte, a.MaxPayload())
		var size int
		var queued, read bool
		done := func() bool { return read && a.Flush() == sent }
		step := func() error {
			if !queued {
				queued = a.Send(&header, noise[:size])
			}
			a.Flush()
			a.Peek()
			if h, _ := b.Peek(); h != nil {
				_, read = b.Read(dst[:size])
			}
			b.Flush()
			return nil
		}
		for _, size = range []int{0, 100, min(100<<10, len(dst))} {
			allocations := testing.AllocsPerRun(20, func() {
				queued, read, sent = false, false, sent+1
				check(t, repeat(done, step))
			})
			if allocations != 0 && !strings.Contains(t.Name(), "/tls") { // whose reads allocate
				t.Errorf("a frame of %d bytes takes %v allocations", size, allocations)
			}
		}
	})
}
