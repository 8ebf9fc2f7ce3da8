package quant

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// BenchmarkSteps times the steps of a quantised AllReduce between two hosts. Its rates count the bytes of elements.
func BenchmarkSteps(b *testing.B) {
	for _, typ := range []elem.Type{elem.Float32, elem.BFloat16} {
		for _, bits := range []Bits{8, 4} {
			for _, size := range []int{256 << 10, 32 << 20} {
				b.Run(fmt.Sprintf("%v/bits=%d/bytes=%d", typ, bits, size), func(b *testing.B) { benchmarkSteps(b, typ, bits, size) })
			}
		}
	}
}

func benchmarkSteps(b *testing.B, typ elem.Type, bits Bits, size int) {
	random := rand.New(rand.NewPCG(1, 1))
	values := make([]float32, size/typ.Size())
	for i := range values {
		values[i] = random.Float32() - 0.5
	}
	source, result := pointer(elementsFrom(typ, values)), pointer(make([]byte, size))
	newRun := func() unsafe.Pointer { return pointer(pack(bits, values)) }
	elements, runs, out := []unsafe.Pointer{source}, []unsafe.Pointer{newRun(), newRun()}, newRun()
	for _, step := range []struct {
		name string
		run  func(*Job)
		job  Job
	}{
		{"pack", (*Job).Pack, Job{Inputs: elements, Out: out}},
		{"packWithFeedback", (*Job).Pack, Job{Inputs: elements, Out: out, Residual: result}},
		{"repack", (*Job).Pack, Job{Inputs: runs, Packed: true, Out: out}},
		{"unpack", (*Job).Unpack, Job{Inputs: runs[:1], Packed: true, Out: result}},
		{"unpackNonTemporal", (*Job).Unpack, Job{Inputs: runs[:1], Packed: true, Out: result, NonTemporal: true}},
	} {
		job := &step.job
		job.Bits, job.Type, job.Count, job.Weights, job.Gain = bits, typ, len(values), []float32{1}, 1
		for _, set := range kernelSets {
			b.Run(step.name+"/"+nameOf(set), func(b *testing.B) {
				useUntilEnd(b, set)
				step.run(job) // maps the pages
				b.SetBytes(int64(size))
				for b.Loop() {
					step.run(job)
				}
			})
		}
	}
}
