package exec

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// message is the part that the programs of a direct Send and a direct Recv have in common.
//
// In place of its data, the sender sends a descriptor of its buffer, which the engine matches like any message.
// The receiver's kernel copies the data, and the receiver then acknowledges it with an empty message.
type message struct {
	*batch
	unpaced
	state      directState
	part       engine.Op
	descriptor sendDescriptor
}

// sendDescriptor tells a receiver where the data is. Its memory layout is its wire format.
type sendDescriptor struct {
	src    gpu.Ref
	ackTag int // the tag of the acknowledgement; it is negative, so that no caller's message can match it
}

// exchange returns the turn that sends or receives the descriptor.
func (p *message) exchange() engine.Turn {
	p.state = exchanging
	p.executor.messages++
	p.descriptor.ackTag = -p.executor.messages // a receiver's is overwritten by the sender's
	p.part.Out, p.part.In = unsafe.Pointer(&p.descriptor), unsafe.Pointer(&p.descriptor)
	return engine.Turn{Part: &p.part, Size: int(unsafe.Sizeof(p.descriptor))}
}

// acknowledge returns the turn that sends or receives the acknowledgement.
func (p *message) acknowledge(kind operation.Kind) engine.Turn {
	p.state = completing
	p.part.Call = operation.Call{Kind: kind}
	p.part.Tag = p.descriptor.ackTag
	return engine.Turn{Part: &p.part}
}

// directSend is the program of a direct Send.
type directSend struct {
	message
	signal      gpu.Signal // released once the receiver has acknowledged the data
	sourceReady uint32     // the event value at which the data may be read
}

func (b *batch) addSend(op *deviceOp, signal gpu.Signal) (engine.Program, error) {
	x := b.executor
	op.Direct = true
	src, err := b.export(&op.src, exportOptions{ipc: x.needsIPC(x.directPeer(op.Peer)), source: true})
	if err != nil {
		return nil, err
	}
	m := message{batch: b, part: *op.Op, descriptor: sendDescriptor{src: src}}
	return &directSend{message: m, signal: signal, sourceReady: b.list.Record()}, nil
}

// Next implements engine.Program.
func (p *directSend) Next() engine.Turn {
	switch p.state {
	case awaitingStream:
		if !p.poll(p.sourceReady) {
			return p.waitOrFail()
		}
		p.exposed++
		return p.exchange()

	case exchanging:
		return p.acknowledge(operation.Recv)

	default:
		p.list.Raise(p.signal, gpu.Released)
		p.exposed--
		return engine.Turn{Done: true}
	}
}

// directReceives holds the copy kernels of a batch's direct receives. The kernels are all alike, and the receives claim
// them in the order in which their descriptors arrive. So no sender waits for another, whatever the caller's order.
type directReceives struct {
	count   int        // the direct receives in the batch
	largest int        // the size of the largest, in bytes
	signal  gpu.Signal // the number of kernels that may run; released once all the data is known to be complete
	kernels []recvKernel
	claimed int // the kernels that have been claimed
	ended   int // the kernels that are known to have copied their data
}

// recvKernel is a copy kernel that has been added to the command list before its job is known.
type recvKernel struct {
	job   []uint64
	ended uint32 // the event value that it stores
}

// directRecv is the program of a direct Recv.
type directRecv struct {
	message
	dst         gpu.Pointer
	kernelEnded uint32 // the event value of the kernel that it has claimed
}

// addRecv adds no commands, since addRecvKernels adds those of all direct receives together.
func (b *batch) addRecv(op *deviceOp) engine.Program {
	op.Direct = true
	b.receives.count++
	b.receives.largest = max(b.receives.largest, countBytes(&op.Call))
	return &directRecv{message: message{batch: b, part: *op.Op}, dst: op.dst.at}
}

// addRecvKernels adds a kernel for each direct receive, with enough thread blocks for any of them.
func (b *batch) addRecvKernels() {
	x, r := b.executor, &b.receives
	if r.count == 0 {
		return
	}
	for i := range r.count {
		launch, job, _ := b.list.NewLaunch(x.abortFlag, recvJobWords) // a job this small always fits in the job cache
		b.list.WaitFor(r.signal, i+1)
		ended := b.list.Launch(gpu.Kernel{Family: gpu.CopyFamily}, x.device.GridSize(r.largest, tile), launch)
		r.kernels = append(r.kernels, recvKernel{job, ended})
	}
	b.list.WaitFor(r.signal, gpu.Released) // a kernel that has found the abort flag set has copied nothing
}

// Next implements engine.Program.
func (p *directRecv) Next() engine.Turn {
	switch p.state {
	case awaitingStream:
		if !p.poll(startEvent) {
			return p.waitOrFail()
		}
		return p.exchange()

	case exchanging:
		p.exposed++ // only now, since no kernel knows the buffer before a descriptor has arrived
		p.state = awaitingKernel
		if !p.claimKernel() {
			return p.waitOrFail()
		}
		fallthrough

	case awaitingKernel:
		if !p.poll(p.kernelEnded) {
			return p.waitOrFail()
		}
		if p.executor.abortFlagSet() {
			return p.executor.abortedTurn()
		}
		r := &p.receives
		r.ended++
		if r.ended == r.count {
			p.list.Raise(r.signal, gpu.Released)
		}
		return p.acknowledge(operation.Send)

	default:
		p.exposed--
		return engine.Turn{Done: true}
	}
}

// claimKernel writes this receive's job for the next kernel, and lets that kernel run. It reports false if the batch has failed.
func (p *directRecv) claimKernel() bool {
	size := countBytes(&p.part.Call)
	var src gpu.Pointer
	if size > 0 {
		src = p.resolve(p.executor.directPeer(p.part.Peer), &p.descriptor.src)
	}
	if p.failed() {
		return false
	}
	r := &p.receives
	kernel := r.kernels[r.claimed]
	r.claimed++
	w := newJobWriter(kernel.job, reduce.None)
	w.addTask(size, []gpu.Pointer{src}, []gpu.Pointer{p.dst})
	p.kernelEnded = kernel.ended
	p.list.Raise(r.signal, r.claimed)
	return true
}
