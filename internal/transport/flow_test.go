package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// noise is what payloads are cut from, each at an offset of its own.
var noise = func() []byte {
	random, b := rand.New(rand.NewPCG(1, 1)), make([]byte, 8<<20)
	for i := range b {
		b[i] = byte(random.Uint32())
	}
	return b
}()

func payloadOf(frame, size int) []byte { return noise[frame*131%(len(noise)/2):][:size] }

func headerOf(frame int) (h wire.Header) {
	h.Root, h.Count, h.Seq, h.Digest = int16(-frame), int64(frame)<<32, uint64(frame), ^uint64(frame)
	h.Factor, h.Frame = float64(frame)/3, wire.Data
	return h
}

// randomSizes draws sizes up to most, as many from each power of two as from the next.
func randomSizes(seed uint64, count, most int) []int {
	random, sizes := rand.New(rand.NewPCG(seed, 2)), make([]int, count)
	for i := range sizes {
		sizes[i] = random.IntN(most>>random.IntN(12) + 1)
	}
	return sizes
}

// flow sends frames of given sizes one way, and checks all that comes out.
// push and pull share nothing that changes, so they may run on two goroutines.
type flow struct {
	from, to transport.Conn
	sizes    []int

	sent, released int
	buffers        [][]byte

	read, moved int
	dst         []byte
}

// push sends what there is room for, and overwrites each payload as soon as it is released.
func (f *flow) push() error {
	for ; f.sent < len(f.sizes); f.sent++ {
		if len(f.buffers) == f.sent {
			f.buffers = append(f.buffers, bytes.Clone(payloadOf(f.sent, f.sizes[f.sent])))
		}
		if header := headerOf(f.sent); !f.from.Send(&header, f.buffers[f.sent]) {
			break
		}
	}
	f.from.Peek()
	released := int(f.from.Flush())
	if released < f.released || released > f.sent {
		return fmt.Errorf("%d of %d frames are released, and %d were before", released, f.sent, f.released)
	}
	for ; f.released < released; f.released++ {
		clear(f.buffers[f.released])
		f.buffers[f.released] = nil
	}
	return f.from.Err()
}

// pull reads what has come of one frame.
func (f *flow) pull() error {
	defer f.to.Flush()
	header, size := f.to.Peek()
	if header == nil {
		if f.dst != nil {
			return fmt.Errorf("frame %d vanished while it was being read", f.read)
		}
		return f.to.Err()
	}
	if f.read == len(f.sizes) || *header != headerOf(f.read) || size != f.sizes[f.read] {
		return fmt.Errorf("frame %d of %d came as %v with %d bytes", f.read, len(f.sizes), *header, size)
	}
	if f.dst == nil {
		f.dst, f.moved = make([]byte, size), 0
	}
	moved, done := f.to.Read(f.dst)
	f.moved += moved
	if !done {
		return f.to.Err()
	}
	if f.moved != size || !bytes.Equal(f.dst, payloadOf(f.read, size)) {
		return fmt.Errorf("frame %d has the wrong contents, after %d of %d bytes were moved", f.read, f.moved, size)
	}
	f.read, f.dst = f.read+1, nil
	return nil
}

func (f *flow) allReleased() bool { return f.released == len(f.sizes) }
func (f *flow) allRead() bool     { return f.read == len(f.sizes) }

func (f *flow) finish(t *testing.T) {
	t.Helper()
	check(t, repeat(func() bool { return f.allReleased() && f.allRead() }, f.push, f.pull))
	check(t, f.pull()) // what an earlier lap left in a ring must not pass for a frame
}

// repeat runs steps in turn until done.
func repeat(done func() bool, steps ...func() error) error {
	for deadline := time.Now().Add(30 * time.Second); !done(); runtime.Gosched() {
		for _, step := range steps {
			if err := step(); err != nil {
				return err
			}
		}
		if time.Now().After(deadline) {
			return errors.New("the connection is stuck")
		}
	}
	return nil
}
