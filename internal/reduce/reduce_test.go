package reduce

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// guarded returns size bytes that end at a page which faults when touched.
func guarded(t testing.TB, size int) []byte {
	page := os.Getpagesize()
	usable := (size/page + 1) * page
	memory, err := unix.Mmap(-1, 0, usable+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		err = unix.Mprotect(memory[usable:], unix.PROT_NONE)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory[usable-size : usable]
}

// placed returns size bytes that start at a cache line, start 16 bytes after one, or end at a page which faults.
func placed(t *testing.T, random *rand.Rand, size int) []byte {
	lines := (size + cacheLine - 1) &^ (cacheLine - 1)
	return guarded(t, []int{lines, lines + cacheLine - 16, size}[random.IntN(3)])[:size]
}

func pointer[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

// fill favours the bytes that make up zeros, infinities, NaNs and extremes.
func fill(random *rand.Rand, b []byte) {
	edges := [][]byte{nil, {0, 0, 0x80, 0x7f, 0xff, 0x7c, 0xf0, 1}, {0, 0, 0, 0x80}, {0x3c, 0x3f, 0x40, 0xbf}}[random.IntN(4)]
	for i := range b {
		b[i] = byte(random.Uint32())
		if edges != nil {
			b[i] = edges[random.IntN(len(edges))]
		}
	}
}

// expect reduces one value per input, repeated so that every kernel sees it.
func expect[T comparable](t *testing.T, op Op, typ elem.Type, want T, values ...T) {
	t.Helper()
	out := make([]T, 131)
	job := Job{Op: op, Type: typ, Size: len(out) * typ.Size(), Out: pointer(out)}
	for _, value := range values {
		input := make([]T, len(out))
		for i := range input {
			input[i] = value
		}
		job.Inputs = append(job.Inputs, pointer(input))
		job.Weights = append(job.Weights, 1)
	}
	job.Run()
	for i, got := range out {
		if got != want {
			t.Fatalf("%v of %v %v: element %d is %v, want %v", op, typ, values, i, got, want)
		}
	}
}

func TestNumberRules(t *testing.T) { withEachSet(t, testNumberRules) }

func testNumberRules(t *testing.T) {
	const negativeZero, oddNaN, one = uint32(1 << 31), uint32(0xffc00123), uint32(0x3f800000)
	expect(t, Min, elem.Float32, elem.NaN32, one, oddNaN, 0)
	expect(t, Max, elem.Float32, elem.NaN32, oddNaN, one, one)
	expect(t, Sum, elem.Float32, elem.NaN32, oddNaN)
	expect(t, Min, elem.Float32, negativeZero, 0, negativeZero, 0)
	expect(t, Max, elem.Float32, 0, negativeZero, 0, negativeZero)

	expect[float32](t, Avg, elem.Float32, math.MaxFloat32, math.MaxFloat32, math.MaxFloat32, math.MaxFloat32)
	expect(t, Avg, elem.Float64, math.MaxFloat64, math.MaxFloat64, math.MaxFloat64)
	expect[float32](t, Avg, elem.Float32, 1e-45, 1e-45, 1e-45)
	expect[uint16](t, Avg, elem.Float16, 0x7bff, 0x7bff, 0x7bff, 0x7bff)
	expect[uint16](t, Avg, elem.BFloat16, 0x7f7f, 0x7f7f, 0x7f7f, 0x7f7f)

	// 256 + 1 + 1 is 258 only if the sum is not rounded on the way.
	expect(t, Sum, elem.BFloat16, elem.BF16.Round(258), elem.BF16.Round(256), elem.BF16.Round(1), elem.BF16.Round(1))
	expect[uint8](t, Sum, elem.Float8E4M3, 0x7e, 0x7e, 0x7e)

	expect[int8](t, Sum, elem.Int8, -56, 100, 100)
	expect[int8](t, Avg, elem.Int8, 100, 100, 101)
	expect[int8](t, Avg, elem.Int8, -3, -3, -4)
	expect[int64](t, Avg, elem.Int64, math.MinInt64, math.MinInt64, math.MinInt64, math.MinInt64)
	expect[uint64](t, Avg, elem.Uint64, math.MaxUint64-1, math.MaxUint64, math.MaxUint64-1)
	expect[uint64](t, Max, elem.Uint64, 1<<63, 1, 1<<63)
}

func TestCopy(t *testing.T) {
	withEachSet(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(2, 2))
		for i := range 100 {
			size := random.IntN(9000)
			dst, src := guarded(t, size+1), guarded(t, size)
			fill(random, src)
			Copy(unsafe.Add(pointer(dst), 1), pointer(src), size, i%2 == 0)
			if dst[0] != 0 || !bytes.Equal(dst[1:], src) {
				t.Fatalf("copy of %d bytes differs", size)
			}
		}
	})
}

func TestCopyTwice(t *testing.T) {
	withEachSet(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 3))
		var job Job
		for i := range 100 {
			size := random.IntN(9000)
			dst, second, src := placed(t, random, size), placed(t, random, size), placed(t, random, size)
			fill(random, src)
			job.CopyTwice(pointer(dst), pointer(second), pointer(src), size, i%2 == 0)
			if !bytes.Equal(dst, src) || !bytes.Equal(second, src) {
				t.Fatalf("copies of %d bytes differ", size)
			}
		}
	})
}
