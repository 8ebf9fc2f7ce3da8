package gpu

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// message is a Send or a Recv between GPUs of one host. In place of its data the sender sends a parcel
// note. The receiver's kernel fetches the data, and an empty message then tells the sender.
type message struct {
	*batch
	unpaced
	part  engine.Op
	note  parcelNote
	stage int
	begun uint32

	own      signal // of a Send
	dst      Pointer
	launched uint32
}

type parcelNote struct {
	src    Ref
	answer int // the tag of the empty message: negative, and so no caller's
}

// receipt is a launch that has been queued for a Recv. They are all alike, and go to the receives in the order
// that their notes come, so that no sender waits for another.
type receipt struct {
	room []uint64
	mark uint32
}

func (b *batch) addSend(o *operand, own signal) (engine.Program, error) {
	o.Direct = true
	p := &message{batch: b, part: *o.Op, own: own}
	var err error
	p.note.src, err = b.show(&o.src, b.member.direct(o.Peer).Process != b.member.own.Process, false, true)
	p.begun = b.mark()
	return p, err
}

func (b *batch) addRecv(o *operand) engine.Program {
	o.Direct = true
	p := &message{batch: b, part: *o.Op, dst: o.dst.at, begun: 1}
	b.receives = append(b.receives, p)
	return p
}

// addReceipts queues a launch for each direct receive, large enough for any of them.
func (b *batch) addReceipts() {
	largest := 0
	for _, p := range b.receives {
		largest = max(largest, p.size())
	}
	for i, p := range b.receives {
		launch, room, _ := b.newLaunch(b.member.gate, b.member.jobWords(&p.part)) // so small a job takes no more memory
		b.await(b.arrived, i+1)
		b.receipts = append(b.receipts, receipt{room, b.run(Kernel{Family: CopyFamily}, b.device.blocksFor(largest, tile), launch)})
	}
	if len(b.receives) > 0 {
		b.await(b.arrived, released) // a kernel that found the gate closed has copied nothing
	}
}

func (p *message) size() int { return int(p.part.Count) * p.part.Type.Size() }

func (p *message) Next() engine.Turn {
	switch sends := p.own != 0; {
	case p.stage == arriving:
		if !p.poll(p.begun) {
			return p.wait()
		}
		p.member.sends++
		p.stage, p.note.answer = showing, -p.member.sends
		if sends { // a Recv tells its peer nothing, and no kernel knows its buffer until a note has come
			p.exposed++
		}
		p.part.Out, p.part.In = unsafe.Pointer(&p.note), unsafe.Pointer(&p.note)
		return engine.Turn{Part: &p.part, Size: int(unsafe.Sizeof(p.note))}
	case p.stage == showing && sends:
		return p.answer(operation.Recv)
	case p.stage == showing:
		p.exposed++
		if p.stage = launching; !p.fetch() {
			return p.wait()
		}
		fallthrough
	case p.stage == launching:
		if !p.poll(p.launched) {
			return p.wait()
		}
		if p.member.gateClosed() {
			return p.member.cutShort()
		}
		p.received++
		if p.received == len(p.receives) {
			p.raise(p.arrived, released)
		}
		return p.answer(operation.Send)
	case sends:
		p.raise(p.own, released)
	}
	p.exposed--
	return engine.Turn{Done: true}
}

func (p *message) answer(kind operation.Kind) engine.Turn {
	p.stage, p.part.Call, p.part.Tag = leaving, operation.Call{Kind: kind}, p.note.answer
	return engine.Turn{Part: &p.part}
}

// fetch lets the next receipt run, as this message's.
func (p *message) fetch() bool {
	var src Pointer
	if p.size() > 0 {
		src = p.follow(p.member.direct(p.part.Peer), &p.note.src)
	}
	if p.err.Load() != nil {
		return false
	}
	r := p.receipts[p.taken]
	j := newJob(r.room, reduce.None)
	j.add(p.size(), []Pointer{src}, []Pointer{p.dst})
	p.taken, p.launched = p.taken+1, r.mark
	p.raise(p.arrived, p.taken)
	return true
}
