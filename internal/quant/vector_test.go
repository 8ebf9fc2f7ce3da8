package quant

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// An arena holds all the buffers of a job with gaps between them, so comparing two arenas also finds a stray write.
type arena struct {
	memory []byte
	used   int
	random *rand.Rand
}

// place copies contents into the arena, at a cache line or else at any byte.
func (a *arena) place(contents []byte) unsafe.Pointer {
	at := a.used + cacheLine + int(-uintptr(pointer(a.memory[a.used:]))%cacheLine) + a.random.IntN(2)*a.random.IntN(cacheLine)
	a.used = at + copy(a.memory[at:], contents)
	return pointer(a.memory[at:])
}

// randomJob returns a job for Pack or for Unpack, and the memory that has all its buffers.
func randomJob(random *rand.Rand, bits Bits, packs bool) (*Job, []byte) {
	job := &Job{
		Bits: bits, Type: types[random.IntN(len(types))], Count: random.IntN(5 * batchBlocks * Block / 2),
		Packed: random.IntN(2) == 0, NonTemporal: random.IntN(2) == 0, Gain: []float32{1, 3, -0.7, 1e38}[random.IntN(4)],
	}
	a := arena{memory: bytes.Repeat([]byte{0xa5}, 6*(4*job.Count+4*cacheLine)), random: random}
	largest := bits.largestScale().step() * float32(bits.largestCode()) // the most that a vector kernel takes
	buffer := func(packed bool) unsafe.Pointer {
		values := finiteValues(random, bits, job.Count)
		switch random.IntN(8) {
		case 0:
			sprinkle(random, values, infinity, -infinity, math.Float32frombits(0xffc00123), math.Float32frombits(0x7f800001))
		case 1:
			sprinkle(random, values, math.MaxFloat32, -math.MaxFloat32, -largest, math.Nextafter32(largest, infinity), 65504)
		}
		if packed {
			return a.place(pack(bits, values))
		}
		return a.place(elementsFrom(job.Type, values))
	}
	for range 1 + random.IntN(3) {
		job.Inputs = append(job.Inputs, buffer(job.Packed))
		job.Weights = append(job.Weights, []float32{1, 1, 1.0 / 3, -2.5}[random.IntN(4)])
	}
	output := func(packed bool) unsafe.Pointer {
		if packed == job.Packed && random.IntN(2) == 0 {
			return job.Inputs[0]
		}
		return buffer(packed)
	}
	job.Out = output(packs)
	switch another := random.IntN(2) == 0; {
	case another && packs:
		job.Residual = output(false)
	case another:
		job.SecondOut = buffer(false)
	}
	return job, a.memory
}

// compareWithPortable runs a job with the kernels in use and with the portable ones, from the same memory.
func compareWithPortable(job *Job, run func(*Job), memory []byte) error {
	before := bytes.Clone(memory)
	run(job)
	got := bytes.Clone(memory)
	copy(memory, before)
	set := kernels
	kernels = nil
	run(job)
	kernels = set
	if bytes.Equal(got, memory) {
		return nil
	}
	at := 0
	for got[at] == memory[at] {
		at++
	}
	return fmt.Errorf("%+v: the byte at %p is %#x, want %#x", *job, &memory[at], got[at], memory[at])
}

func TestVectorKernelsMatchPortableOnes(t *testing.T) {
	trials := 400
	if testing.Short() {
		trials = 60
	}
	withSets(t, kernelSets[1:], func(t *testing.T, bits Bits, random *rand.Rand) {
		kept := new(batch) // What one job leaves there must not matter to the next.
		for trial := range trials {
			job, memory := randomJob(random, bits, trial%2 == 0)
			job.batch = kept
			if err := compareWithPortable(job, []func(*Job){(*Job).Pack, (*Job).Unpack}[trial%2], memory); err != nil {
				t.Fatalf("trial %d: %v", trial, err)
			}
		}
	})
}

// A peer's run may hold codes and scales that Pack never writes.
func TestVectorKernelsMatchOnAnyBytes(t *testing.T) {
	withSets(t, kernelSets[1:], func(t *testing.T, bits Bits, random *rand.Rand) {
		const blocks = 8 * batchBlocks
		for _, typ := range types {
			job := &Job{Bits: bits, Type: typ, Count: blocks * Block, Packed: true}
			memory := make([]byte, job.Count*typ.Size()+bits.Size(job.Count))
			for i := range memory {
				memory[i] = byte(random.Uint32())
			}
			job.Out, job.Inputs = pointer(memory), []unsafe.Pointer{pointer(memory[job.Count*typ.Size():])}
			for block := range blocks {
				*job.scaleAt(job.Inputs[0], block) &^= notFinite
			}
			*job.scaleAt(job.Inputs[0], 0) = 0x7f80 // infinity
			if err := compareWithPortable(job, (*Job).Unpack, memory); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestVectorKernelsTakeEveryOrdinaryBatch(t *testing.T) {
	if runtime.GOARCH == "arm64" && nameOf(kernels) != "NEON" {
		t.Errorf("arm64 runs the %s kernels", nameOf(kernels))
	}
	withSets(t, kernelSets[1:], func(t *testing.T, bits Bits, random *rand.Rand) {
		for blocks := 1; blocks <= batchBlocks; blocks++ {
			values := finiteValues(random, bits, blocks*Block)
			job := packJob(bits, values, make([]byte, bits.Size(len(values))))
			job.batch = new(batch)
			for i := range job.batch.sum {
				job.batch.sum[i] = infinity
			}
			packed := job.packBatch(0, blocks)
			job.Inputs[0], job.Packed, job.Out = job.Out, true, pointer(values)
			if unpacked := job.unpackBatch(0, blocks); !packed || !unpacked {
				t.Fatalf("%d blocks: packed %v, unpacked %v", blocks, packed, unpacked)
			}
		}
	})
}

func TestAJobThatIsUsedAgainDoesNotAllocate(t *testing.T) {
	values := make([]float32, 3000)
	job := packJob(4, values, make([]byte, Bits(4).Size(len(values))))
	back := Job{Bits: 4, Type: elem.Float32, Count: len(values), Inputs: []unsafe.Pointer{job.Out}, Packed: true, Out: pointer(values)}
	if allocations := testing.AllocsPerRun(5, func() { job.Pack(); back.Unpack() }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
