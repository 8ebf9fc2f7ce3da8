package cuda

import (
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// This file has the fake driver's kernels. They keep to the protocols of those in the directory kernels, with one thread.

func (d *fakeDriver) launch(c *gpu.Command) {
	d.launches.Add(1)
	d.hold.Lock()
	d.hold.Unlock() //nolint:staticcheck // a test holds the lock to keep kernels from starting
	d.widest.Store(max(d.widest.Load(), int64(c.Size)))
	switch {
	case d.Check(0) != nil:
	case c.Lockstep != nil:
		d.lockstepLaunches.Add(1)
		d.goInLockstep(c.Kernel, c.Lockstep)
	case c.Kernel.Family == gpu.ReduceFamily || c.Kernel.Family == gpu.CopyFamily:
		d.work(c.Kernel, &c.Launch)
	default:
		d.launchSmall(c.Kernel, c.Size, &c.Launch)
		d.word(c.Launch.Event).Store(c.Launch.EventValue)
	}
}

// launchSmall runs a kernel that is not a task kernel.
func (d *fakeDriver) launchSmall(k gpu.Kernel, blocks int, l *gpu.Launch) {
	dst, src, count := gpu.Pointer(l.Args[0]), gpu.Pointer(l.Args[1]), int(l.Args[2])
	switch k.Family {
	case gpu.ScaleFamily:
		if count > 0 {
			to, from := elem.Type(l.Args[4]>>8), elem.Type(l.Args[4])
			out, in := at[byte](d, dst, count*to.Size()), at[byte](d, src, count*from.Size())
			reduce.Scale(unsafe.Pointer(&out[0]), to, unsafe.Pointer(&in[0]), from, count, math.Float64frombits(l.Args[3]))
		}
	case gpu.BlocksFamily:
		count = min(count, blocks*int(l.Args[3]))
		size, shift := int(uint32(l.Args[4])), l.Args[4]>>32
		if size > 0 {
			for _, p := range at[[2]uint32](d, l.Job, count) {
				copy(at[byte](d, dst+gpu.Pointer(p[0])<<shift, size), at[byte](d, src+gpu.Pointer(p[1])<<shift, size))
			}
			return
		}
		for _, p := range at[[3]gpu.Pointer](d, l.Job, count) {
			copy(at[byte](d, dst+p[0], int(p[2])), at[byte](d, src+p[1], int(p[2])))
		}
	}
}

// spin waits until done reports true, or reports false if the GPU breaks first.
func (d *fakeDriver) spin(done func() bool) bool {
	for !done() {
		if d.broken() != nil {
			return false
		}
		time.Sleep(20 * time.Microsecond)
	}
	return true
}

func (d *fakeDriver) work(k gpu.Kernel, l *gpu.Launch) {
	const stopped, lastJob = 1 << 29, 1 << 32
	gate, stays := gpu.Pointer(l.Args[1]), l.Args[2] != 0
	for number := l.EventValue; d.spin(func() bool { return d.wideWord(gate) >= uint64(number) }); number++ {
		isStopped := d.wideWord(gate) >= stopped
		if !isStopped && (l.AbortFlag == 0 || d.word(l.AbortFlag).Load() == 0) {
			d.runJob(k, d.jobAt(l.Job))
		}
		if l.AbortFlag != 0 {
			d.word(l.AbortFlag + 4 + gpu.Pointer(l.Slot&^3)).And(^(0xff << (l.Slot % 4 * 8)))
		}
		if isStopped {
			return
		}
		isLast := d.jobAt(l.Job)[1]&lastJob != 0
		d.word(l.Event).Store(number)
		if !stays || isLast {
			return
		}
	}
}

func (d *fakeDriver) jobAt(address gpu.Pointer) []uint64 {
	return at[uint64](d, address, int(at[uint64](d, address, 1)[0]))
}

func (d *fakeDriver) runJob(k gpu.Kernel, job []uint64) {
	tasks, flags := splitJob(job)
	d.runTasks(k, tasks)
	d.raise(flags, job[2])
}

func splitJob(job []uint64) (tasks, flags []uint64) {
	end := job[0] - uint64(uint32(job[1]))
	return job[gpu.JobHeaderWords:end], job[end:job[0]]
}

func (d *fakeDriver) raise(flags []uint64, value uint64) {
	for _, flag := range flags {
		at[atomic.Uint64](d, gpu.Pointer(flag), 1)[0].Store(value)
	}
}

// runTasks runs the tasks from last to first, since nothing may depend on their order.
func (d *fakeDriver) runTasks(k gpu.Kernel, words []uint64) {
	if len(words) == 0 {
		return
	}
	size, form := int(min(words[0], words[1])), words[2]
	inputs, outputs := words[3:][:uint16(form)], words[3+uint16(form):][:uint16(form>>16)]
	job := reduce.Job{Op: reduce.Op(form >> 40), Type: elem.Type(form >> 32), Size: size}
	words = words[3+len(inputs)+len(outputs):]
	if job.Op.Weighted() {
		for _, word := range words[:len(inputs)] {
			weight := float64(int64(word))
			if job.Op == reduce.ScaledSum && job.Type.IsFloat() {
				weight = math.Float64frombits(word)
			}
			job.Weights = append(job.Weights, weight)
		}
		words = words[len(inputs):]
	}
	d.runTasks(k, words)
	var result []byte
	switch {
	case size == 0:
		return
	case job.Op == reduce.None:
		result = at[byte](d, gpu.Pointer(inputs[0]), size)
	case k.Quantizes:
		d.quantize(&job, form, inputs, outputs)
		return
	case k.Type != job.Type || form>>48 != 0:
		panic(fmt.Sprintf("the kernel %v cannot run a task of the form %#x", k, form))
	case len(inputs) == 0:
		result = make([]byte, size)
	default:
		d.reduced.Add(int64(size))
		result = make([]byte, size)
		job.Out = unsafe.Pointer(&result[0])
		for _, input := range inputs {
			job.Inputs = append(job.Inputs, unsafe.Pointer(&at[byte](d, gpu.Pointer(input), size)[0]))
		}
		job.Run()
	}
	for _, address := range slices.Concat(inputs, outputs) {
		if d.find(gpu.Pointer(address)).kind == "host" {
			d.hostBytes.Add(int64(size))
		}
	}
	for _, output := range outputs {
		if !d.losesPeerWrites.Load() || d.find(gpu.Pointer(output)).kind != "mapped" {
			copy(at[byte](d, gpu.Pointer(output), size), result)
		}
	}
}

// quantize runs a task of the kernel that quantises. The sum has all of the task but its form and its addresses.
func (d *fakeDriver) quantize(sum *reduce.Job, form uint64, inputs, outputs []uint64) {
	fourBits, readsRuns, writesRun := form>>48&1 != 0, form>>49&1 != 0, form>>50&1 != 0
	job := quant.Job{Bits: 8, Type: sum.Type, Count: sum.Size / sum.Type.Size(), Packed: readsRuns, Gain: float32(form >> 52)}
	if fourBits {
		job.Bits = 4
	}
	operand := func(address uint64, isRun bool) unsafe.Pointer {
		size := sum.Size
		if isRun {
			size = job.Bits.Size(job.Count)
		}
		if isRun && address%16 != 0 {
			panic(fmt.Sprintf("a misaligned run of blocks at %#x", address))
		}
		return unsafe.Pointer(&at[byte](d, gpu.Pointer(address), size)[0])
	}
	for _, input := range inputs {
		job.Inputs = append(job.Inputs, operand(input, readsRuns))
	}
	for _, weight := range sum.Weights {
		job.Weights = append(job.Weights, float32(weight))
	}
	job.Out = operand(outputs[0], writesRun)
	var second unsafe.Pointer
	if len(outputs) > 1 {
		second = operand(outputs[1], false)
	}
	switch {
	case len(inputs) == 0:
		clear(at[byte](d, gpu.Pointer(outputs[0]), sum.Size))
	case writesRun:
		job.Residual = second
		job.Pack()
	default:
		job.SecondOut = second
		job.Unpack()
	}
}

func (d *fakeDriver) goInLockstep(k gpu.Kernel, l *gpu.Lockstep) {
	const gaveUp = 1 << 31
	control, finished := &at[gpu.Control](d, l.Control, 1)[0], d.word(l.Window)
	flags := at[atomic.Uint64](d, gpu.FlagIn(l.Window, 0), int(l.Ranks))
	own := gpu.Flag(flags[l.Self].Load())
	if own.Signature() != 0 || finished.Load() != 0 || !d.runTicks(k, l, control, flags, uint32(own)) {
		if finished.Or(gaveUp) == 0 {
			d.spin(func() bool { return control.State.Load() == gpu.Released })
		}
	}
}

// runTicks reports false if the communicator has failed.
func (d *fakeDriver) runTicks(k gpu.Kernel, l *gpu.Lockstep, control *gpu.Control, flags []atomic.Uint64, start uint32) bool {
	failed := func() bool { return control.State.Load() != gpu.Working }
	signature := gpu.Signature(l.Fingerprint, l.HostCollectives)
	if l.Replay != 0 {
		signature = gpu.Signature(l.Fingerprint, control.HostCollectives.Load())
	}
	for tick := range l.Ticks {
		arrived := func() bool {
			for i := range flags {
				flag := gpu.Flag(flags[i].Load())
				if lead := flag.Lead(start + tick); lead < 0 || lead == 0 && tick > 0 && flag.Signature() != signature {
					return false
				}
			}
			return true
		}
		d.spin(func() bool { return arrived() || failed() })
		if !arrived() {
			return false
		}
		tasks, raised := splitJob(resolve(l, tick))
		d.runTasks(k, tasks)
		if tick == 0 && l.Replay != 0 {
			logged := d.word(l.Window + 4)
			if !d.spin(func() bool { return logged.Load()-control.Followed.Load() < gpu.ReplayLogLength || failed() }) || failed() {
				return false
			}
			at[gpu.ReplayLog](d, l.Log, 1)[0][(logged.Add(1)-1)%gpu.ReplayLogLength].Store(uint64(l.Replay)<<32 | uint64(start))
		}
		if tick == 0 && failed() {
			return false
		}
		if tick+1 == l.Ticks {
			signature = 0
		}
		d.raise(raised, uint64(gpu.NewFlag(start+tick+1, signature)))
	}
	return true
}

// resolve returns the job of a tick.
func resolve(l *gpu.Lockstep, tick uint32) []uint64 {
	job := slices.Clone(l.Template[:l.Template[0]])
	for i, word := range job {
		round, value := tick-uint32(word>>58&7), word<<6>>6
		done := uint64(round) * l.Stride
		switch gpu.Variation(word >> 61) {
		case gpu.InSrc:
			job[i] = uint64(l.Src) + value + done
		case gpu.InDst:
			job[i] = uint64(l.Dst) + value + done
		case gpu.InSlot:
			job[i] = value + uint64(round%2)*l.SlotSize
		case gpu.Remaining:
			job[i] = 0
			if round < l.Rounds && done < value {
				job[i] = value - done
			}
		}
	}
	return job
}
