package gpu

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Buffers are an operation's. One that it does not use is the zero View.
type Buffers struct{ Dst, Src memory.View }

// batch is operations of one call, and their script. That has the sends' first halves, then the collectives in
// order, then the receives, and then waits for the sends. So nothing that a peer needs is held up by a message.
// No stream gets past an operation before the host has said that it succeeded.
type batch struct {
	*script
	member  *Member
	queued  bool
	err     atomic.Pointer[error]
	exposed int          // unfinished operations whose buffers a kernel may touch, on the strength of what ranks have told each other
	users   atomic.Int32 // the engine, and a caller that is still submitting

	arrived  signal // counts the direct receives that may run
	receives []*message
	receipts []receipt
	taken    int // of those
	received int // of the receives, once their data is known to be whole
}

// operand is an operation and where its buffers lie.
type operand struct {
	*engine.Op
	dst, src side
	factorAt Pointer
}

type side struct {
	at         Pointer
	allocation Allocation
	blocks     []block
}

// newBatch returns nil if there are no operations. After an error they have programs that fail with it.
func (m *Member) newBatch(ctx context.Context, stream Stream, queued bool, operands []operand) (*batch, error) {
	if len(operands) == 0 {
		return nil, nil
	}
	b := &batch{member: m, queued: queued}
	if err := b.begin(ctx, stream, operands); err != nil {
		for _, o := range operands {
			o.Program = doomed{m.notice(err)}
		}
		return nil, err
	}
	b.users.Store(1)
	if queued {
		b.users.Add(1)
	}
	return b, nil
}

func (b *batch) begin(ctx context.Context, stream Stream, operands []operand) (err error) {
	m, ticket := b.member, uint32(collectivesTicket)
	if err = m.turns.take(ctx, b.queued); err != nil {
		return err
	}
	if b.queued {
		m.device.beginWaiting() // from here on, not even Close takes the gate away
		ticket, err = m.device.takeTicket(func() error { return cmp.Or(ctx.Err(), m.unusable()) })
	} else {
		err = m.unusable()
	}
	if err == nil && m.sharing {
		err = m.registerGate()
	}
	if err == nil {
		err = b.write(stream, ticket, operands)
	}
	if err != nil {
		m.turns.end()
		b.endWaiting()
	}
	return err
}

func (m *Member) unusable() error {
	if m.Failure() != nil || m.isClosed() {
		return errors.New("the communicator has ended")
	}
	return m.device.Err()
}

func (b *batch) endWaiting() {
	if b.queued {
		b.member.device.waiting.Add(-1)
	}
}

func (m *Member) locateAll(request *engine.Request, buffers []Buffers) ([]operand, error) {
	operands := make([]operand, 0, len(buffers))
	for op := range request.Ops {
		o, err := m.locate(op, &buffers[len(operands)])
		if err != nil && m.device.inspect() == nil {
			return nil, err
		}
		operands = append(operands, o)
	}
	return operands, nil
}

func (m *Member) locate(op *engine.Op, buffers *Buffers) (o operand, err error) {
	o = operand{Op: op, dst: side{at: AddressOf(buffers.Dst)}, src: side{at: AddressOf(buffers.Src)}}
	o.dst.blocks, o.src.blocks = blocksOf(&buffers.Dst, &op.Dst, op, dstBlocked, m.Size), blocksOf(&buffers.Src, &op.Src, op, srcBlocked, m.Size)
	if o.dst.allocation, err = m.device.Locate(buffers.Dst); err != nil {
		return o, err
	}
	o.src.allocation, err = m.device.Locate(buffers.Src)
	return o, err
}

func (b *batch) write(stream Stream, ticket uint32, operands []operand) (err error) {
	m, jobWords := b.member, 0
	for _, o := range operands {
		if jobWords += m.jobWords(o.Op); o.factorAt != 0 {
			jobWords += jobHead
		}
	}
	if b.script, err = m.device.newScript(stream, ticket, 1+len(operands), jobWords); err != nil {
		return err
	}
	b.arrived = b.newSignal()
	b.mark()
	var sent []signal
	for phase := range phases {
		if phase == stagedReceives {
			b.addReceipts()
		}
		for i := range operands {
			if o := &operands[i]; m.phaseOf(o.Op) == phase && err == nil {
				own := b.newSignal()
				if o.Program, err = b.add(o, own); o.Kind == operation.Send {
					sent = append(sent, own)
				}
			}
		}
	}
	for _, own := range sent {
		b.await(own, released)
	}
	if b.seal(); err != nil {
		b.recycle()
	}
	return err
}

// The parts of a script. Staged receives come last, since no peer waits for their copies.
const (
	sends = iota
	collectives
	directReceives
	stagedReceives
	phases
)

func (m *Member) phaseOf(op *engine.Op) int {
	switch {
	case op.Kind == operation.Send:
		return sends
	case op.Kind != operation.Recv:
		return collectives
	case m.direct(op.Peer) != nil:
		return directReceives
	}
	return stagedReceives
}

// fetchFactor has the stream copy a factor that is in device memory to the host. It returns what
// gives the operation that factor, once the stream has passed the next mark.
func (b *batch) fetchFactor(o *operand) func() float64 {
	op := o.Op
	if o.factorAt == 0 {
		return func() float64 { return op.Factor }
	}
	at, room := b.newJob(jobHead)
	b.copy(at, o.factorAt, op.Type.Size())
	return func() float64 {
		op.Factor = reduce.Value(unsafe.Pointer(&room[0]), op.Type)
		return op.Factor
	}
}

// add writes an operation's part of the script.
func (b *batch) add(o *operand, own signal) (engine.Program, error) {
	m := b.member
	switch {
	case o.Kind == operation.Send && m.direct(o.Peer) != nil:
		return b.addSend(o, own)
	case o.Kind == operation.Recv && m.direct(o.Peer) != nil:
		return b.addRecv(o), nil
	case !o.Kind.PointToPoint() && o.Kind != operation.Barrier && m.launchers != nil:
		return b.addCollective(o, own)
	}
	return b.addStaged(o, own)
}

func (b *batch) fail(err error) {
	if err != nil {
		b.err.CompareAndSwap(nil, &err)
	}
}

// poll moves a pumped script on, and reports whether its stream has reached a mark.
func (b *batch) poll(mark uint32) bool {
	if !b.queued && b.err.Load() == nil {
		b.fail(b.pump())
	}
	return b.reached(mark)
}

// wait is the turn of a program whose stream has not got far enough.
func (b *batch) wait() engine.Turn {
	if b.fail(b.device.Err()); b.err.Load() != nil {
		return engine.Turn{Failure: b.member.notice(*b.err.Load())}
	}
	return engine.Turn{}
}

func (m *Member) notice(err error) *failure.Notice {
	return &failure.Notice{Cause: failure.GPUFailed, Rank: m.Rank, Detail: err.Error()}
}

// end takes the buffers back. It lets the stream go on, unless that is a caller's and the operations have failed.
func (b *batch) end(succeeded bool) {
	defer b.member.turns.end()
	if !succeeded && b.exposed > 0 {
		b.member.withdraw()
	}
	if !succeeded && b.queued {
		b.member.hold(b.finish)
		return
	}
	b.finish()
}

func (b *batch) finish() {
	b.release(b.arrived)
	if !b.queued && b.last.Load() != released {
		_ = b.device.wait(b.passed) // a broken GPU writes nothing more
	}
	b.leave()
}

func (b *batch) leave() {
	if b.users.Add(-1) == 0 {
		b.endWaiting()
		b.retire()
	}
}

// unpaced is for programs whose parts do not wait for the device.
type unpaced struct{}

func (unpaced) Ready(int) bool { return true }
func (unpaced) Produced(int)   {}

// doomed is the program of an operation that could not be prepared.
type doomed struct{ why *failure.Notice }

func (d doomed) Next() engine.Turn { return engine.Turn{Failure: d.why} }
func (doomed) Ready(int) bool      { return true }
func (doomed) Produced(int)        {}
