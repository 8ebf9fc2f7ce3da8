package exec

import (
	"math/bits"
	"slices"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// slots hands out the messageSlots slots of one kind, by number. The zero value has all of them free.
type slots struct {
	taken    uint8   // a bit for each
	emptying []chunk // those that are free once the GPU has copied them
}

// chunk is a part of a message in a slot, together with the task that fills or empties the slot.
type chunk struct {
	slot   int
	worker *gpu.Worker
	ticket gpu.Ticket
}

// take returns a free slot, or reports false if there is none.
func (s *slots) take() (slot int, ok bool) {
	s.reclaim()
	slot = bits.TrailingZeros8(^s.taken)
	if slot >= messageSlots {
		return 0, false
	}
	s.taken |= 1 << slot
	return slot, true
}

func (s *slots) put(slot int) { s.taken &^= 1 << slot }

// putOnceCopied frees a chunk's slot when its task is done. Any message that wants a slot then keeps the task
// moving, since the chunk's own message may be waiting for its peer.
func (s *slots) putOnceCopied(c chunk) { s.emptying = append(s.emptying, c) }

func (s *slots) reclaim() {
	s.emptying = slices.DeleteFunc(s.emptying, func(c chunk) bool {
		done, _ := c.worker.Done(c.ticket) // the chunk's own message reports an error
		if done {
			s.put(c.slot)
		}
		return done
	})
}

// readAhead copies the chunks of a send into slots, before they are wanted.
type readAhead struct {
	worker    *gpu.Worker
	slots     *slots
	src       gpu.Pointer
	size      int
	chunkSize int
	slotsAt   gpu.Pointer // the address of slot 0

	first  int     // the offset in the message of chunks[0]
	chunks []chunk // those that hold a slot
}

// chunksAhead lets one chunk be copied while another travels, and leaves slots to other messages.
const chunksAhead = 2

// fill starts to copy further chunks, as far as there are slots.
func (r *readAhead) fill() {
	for at := r.first + len(r.chunks)*r.chunkSize; at < r.size && len(r.chunks) < chunksAhead; at += r.chunkSize {
		slot, ok := r.slots.take()
		if !ok {
			return
		}
		task := gpu.CopyTask(r.slotsAt+gpu.Pointer(slot*r.chunkSize), r.src+gpu.Pointer(at), min(r.chunkSize, r.size-at))
		r.chunks = append(r.chunks, chunk{slot, r.worker, r.worker.Add(task)})
	}
}

// awaitChunk returns a turn that is Done if the chunk in which an offset lies has been copied, and then also its slot.
func (r *readAhead) awaitChunk(b *batch, offset int) (slot int, turn engine.Turn) {
	r.fill()
	i := (offset - r.first) / r.chunkSize
	if i >= len(r.chunks) {
		return 0, b.executor.wait()
	}
	return r.chunks[i].slot, b.awaitTicket(r.chunks[i].ticket)
}

// pass gives back the slots of the chunks that start before an offset.
func (r *readAhead) pass(offset int) {
	for ; r.first < offset && len(r.chunks) > 0; r.first += r.chunkSize {
		r.slots.put(r.chunks[0].slot)
		r.chunks = r.chunks[1:]
	}
}
