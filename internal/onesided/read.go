package onesided

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/rma"
)

// readState is the part of a peer that reads the other agent's memory, in rendezvous.
type readState struct {
	reading scheduler     // the flows that have more to read
	pending []pendingRead // oldest first
}

// pendingRead is a copy into a region that an adapter or a GPU has not finished.
type pendingRead struct {
	rma.Completion
	flow      *flow
	size      int
	byAdapter bool // it is an RDMA read, whose failure says nothing of the GPU
}

// maxPending bounds the reads in flight on one link, and so what a new transfer may find ahead of it.
const maxPending = 16

// takesDescriptor reports whether a descriptor may come now.
func (f *flow) takesDescriptor() bool {
	if f.source || f.rendezvous || f.Size == 0 {
		return false
	}
	return f.stage == moving && f.next.left == f.Size || f.withholding
}

// startReading has the destination start to read the memory that the source has exported.
func (f *flow) startReading(export *rma.Export) {
	f.rendezvous = true
	f.withholding = false
	f.stage = moving
	f.rewind()
	f.reader = f.region.mem.Map(f.peer.conn.rma(), export)
	if f.reader == nil {
		f.fallBack()
		return
	}
	if !f.awaitsHead {
		f.peer.reading.add(f)
	}
}

// fallBack gives up reading, and asks for the rest as eager data. Frames survive any change of the link's path.
// The source needs the whole list for that, so one that was withheld goes first.
func (f *flow) fallBack() {
	f.unschedule()
	f.peer.cancelReads(f)
	f.reader = nil
	if f.listed < f.Entries {
		f.stage = listing
		f.peer.sending.add(f)
		return
	}
	f.askForEager()
}

func (f *flow) askForEager() {
	f.stage = moving
	f.rewind()
	f.next.advance(f.landed)
	f.peer.queueCount(fallbackFrame, f.id, f.landed)
}

// pollReads collects the reads that have completed, and starts one more. It reports whether it did either.
func (p *peer) pollReads() (moved bool) {
	for len(p.pending) > 0 {
		oldest := p.pending[0]
		done, err := oldest.Done()
		if !done && err == nil {
			break
		}
		moved = true
		p.pending = slices.Delete(p.pending, 0, 1)
		switch f := oldest.flow; {
		case done:
			if f.reader != nil { // otherwise it was a scatter of eager data, which is counted already
				p.bytesRead += uint64(oldest.size)
			}
			f.land(oldest.size)
		case f.region.mem.Device != nil && !oldest.byAdapter:
			f.abort(gpuFailed(err))
		default:
			f.fallBack()
		}
	}
	started := len(p.pending) < maxPending && p.reading.serve(p.readChunk)
	return moved || started
}

// readChunk is a flow's turn in the scheduler of reads.
func (p *peer) readChunk(f *flow) (taken, again bool) {
	size, completion, err := f.readNext()
	switch {
	case err != nil:
		f.fallBack()
		return true, false
	case size == 0:
		return false, true
	case completion != nil:
		f.next.advance(size)
		_, byAdapter := p.conn.(*remoteConn)
		p.pending = append(p.pending, pendingRead{completion, f, size, byAdapter})
	default:
		f.next.advance(size)
		p.bytesRead += uint64(size)
		f.land(size)
	}
	if f.next.atEnd() {
		f.unschedule()
		return true, false
	}
	return true, true
}

// readNext starts the next read, and returns its size, or 0 if there is no room for it.
// It reads all of a list of blocks, if the reader takes that as it is.
func (f *flow) readNext() (size int, completion rma.Completion, err error) {
	if blocks, isBlocks := f.list.(*blockList); isBlocks && f.next.left == f.Size {
		completion, err = f.reader.ReadBlocks(blocks.whole(), f.head)
		if completion != nil || err != nil {
			return f.Size, completion, err
		}
	}
	bytes, count := f.reader.Limits()
	pieces, size := f.next.nextChunk(&f.peer.chunkBuffer, bytes, count)
	left, completion, err := f.reader.Read(pieces)
	return size - left, completion, err
}

// cancelReads cancels a flow's pending reads, and returns once none of them can land any more.
func (p *peer) cancelReads(f *flow) {
	p.pending = slices.DeleteFunc(p.pending, func(r pendingRead) bool {
		if r.flow == f {
			r.Cancel()
		}
		return r.flow == f
	})
}
