package cuda

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// This file tests and times the kernel that quantises by itself, with no plan around it.

// newQuantizer returns a function that runs a task in that many thread blocks, and waits for it.
func newQuantizer(tb testing.TB, device *gpu.Device, blocks int) func(*gpu.Task) {
	worker, err := device.NewWorker(gpu.WorkerConfig{
		Stream: device.SharedStream(), Slot: gpu.SharedStreamSlot, Blocks: blocks, HostDriven: true,
		Stages: []gpu.Stage{{Kernel: gpu.Kernel{Family: gpu.ReduceFamily, Quantizes: true}}},
	})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(worker.Retire)
	return func(task *gpu.Task) {
		ticket := worker.Add(task)
		for done := false; !done; {
			if done, err = worker.Done(ticket); err == nil {
				err = device.Check()
			}
			if err != nil {
				tb.Fatal(err)
			}
		}
	}
}

// randomTask returns a task on an arena, and the same work for the CPU on a copy of that. Each operand has a part of the arena.
func randomTask(random *rand.Rand, typ elem.Type, arena gpu.Pointer, host []byte, partSize int) (*gpu.Task, *quant.Job) {
	job := &quant.Job{Bits: 4 << random.IntN(2), Type: typ, Count: 1 + random.IntN((partSize/4-8)>>random.IntN(10))}
	job.Gain = float32(1 + random.IntN(gpu.MaxGain))
	job.Packed = random.IntN(2) == 0
	size := uint64(job.Count * typ.Size())
	task := &gpu.Task{Size: size, Limit: size, Op: reduce.Sum, Type: typ}
	task.Quantization = gpu.Quantization{Bits: job.Bits, ReadsRuns: job.Packed, WritesRun: !job.Packed || random.IntN(2) == 0, Gain: int(job.Gain)}

	next := 0
	operand := func(list *[]gpu.Pointer, isRun bool) unsafe.Pointer {
		at := next
		if !isRun {
			at += []int{0, 0, typ.Size(), 1}[random.IntN(4)]
		}
		next += partSize
		*list = append(*list, arena+gpu.Pointer(at))
		return unsafe.Pointer(&host[at])
	}
	for range 1 + random.IntN(3) {
		job.Inputs = append(job.Inputs, operand(&task.Inputs, job.Packed))
		if !job.Packed {
			weight := []float32{1, 1.0 / 3, -2.5}[random.IntN(3)]
			job.Weights = append(job.Weights, weight)
			task.Op, task.Weights = reduce.ScaledSum, append(task.Weights, gpu.Weight(float64(weight), typ))
		}
	}
	job.Out = operand(&task.Outputs, task.WritesRun)
	switch {
	case random.IntN(3) == 0:
	case task.WritesRun:
		job.Residual = operand(&task.Outputs, false)
	default:
		job.SecondOut = operand(&task.Outputs, false)
	}
	return task, job
}

// packInputs replaces a job's inputs, which are still elements, with runs of the same values.
func packInputs(job *quant.Job) {
	for _, input := range job.Inputs {
		run := make([]byte, job.Bits.Size(job.Count))
		pack := quant.Job{Bits: job.Bits, Type: job.Type, Count: job.Count, Inputs: []unsafe.Pointer{input}, Weights: []float32{1}}
		pack.Out = unsafe.Pointer(&run[0])
		pack.Pack()
		copy(unsafe.Slice((*byte)(input), len(run)), run)
	}
}

// quantizingTasks compares the runs too, which the peers of a GPU may read with a CPU. Its few thread blocks take long tiles.
func quantizingTasks(tasks int) func(*world) {
	return func(w *world) {
		const partSize, parts = 128 << 10, 5
		arena, run := w.alloc(parts*partSize), newQuantizer(w, w.device.gpu, 2)
		for seed := range uint64(tasks) {
			typ := quantizedTypes[seed/6%3]
			host := hardFloats(seed<<8, arena.Len(), typ)
			task, job := randomTask(rand.New(rand.NewPCG(seed, 6)), typ, address(arena), host, partSize)
			if job.Packed {
				packInputs(job)
			}
			w.upload(arena, host)
			run(task)
			if task.WritesRun {
				job.Pack()
			} else {
				job.Unpack()
			}
			w.same(arena, host, fmt.Sprintf("seed %d: %+v", seed, task))
		}
	}
}

func TestATaskSaysAllThatAQuantizingJobDoes(t *testing.T) { onFakes(t, "a", quantizingTasks(50)) }

func TestQuantizingTasksOnAGPU(t *testing.T) {
	tasks := 3000
	if testing.Short() {
		tasks = 300
	}
	onAGPU(t, "a", quantizingTasks(tasks))
}

// BenchmarkQuantizeOnAGPU counts the bytes of the elements. The kernel has as many thread blocks as it does in a collective.
func BenchmarkQuantizeOnAGPU(b *testing.B) {
	const size = 256 << 20
	device, err := Open(0, RequireGPU)
	if err != nil {
		b.Skip("needs a GPU:", err)
	}
	memory, err := Alloc[byte](device, 2*size)
	ring, ringErr := device.gpu.NewRing(size)
	if err := errors.Join(err, ringErr); err != nil {
		b.Fatal(err)
	}
	defer func() { _ = device.Free(memory) }()
	defer device.gpu.FreeRing(ring)
	elements, run := address(memory), newQuantizer(b, device.gpu, gpu.LinkBlocks)

	for _, typ := range quantizedTypes {
		if err := device.Copy(memory.Slice(0, size), tutti.BufferOf(noise(4<<8, size, typ))); err != nil { // ordinary numbers
			b.Fatal(err)
		}
		for _, bits := range []quant.Bits{8, 4} {
			for _, blocks := range []struct {
				where string
				at    gpu.Pointer
			}{{"device", elements + size}, {"pinned", ring.At}} {
				pack, unpack := gpu.CopyTask(blocks.at, elements, size), gpu.CopyTask(elements, blocks.at, size)
				pack.WritesRun, unpack.ReadsRuns = true, true
				for i, task := range []*gpu.Task{pack, unpack} {
					task.Op, task.Type, task.Bits = reduce.Sum, typ, bits
					b.Run(fmt.Sprintf("%v/%d bits/%s/%s", typ, bits, blocks.where, []string{"pack", "unpack"}[i]), func(b *testing.B) {
						b.SetBytes(size)
						for b.Loop() {
							run(task)
						}
					})
				}
			}
		}
	}
}
