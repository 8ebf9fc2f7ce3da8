package onesided

import (
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// A GPU copies a long list of blocks sooner if it finds a [gpu.Head] ready. The goroutine that starts a pull packs that
// while the progress thread opens the flow at the target, and then posts it. The flow reads nothing until it has come.

// blocksForHead returns the blocks of a pull that would gain from a head, or else nil. It is for the initiator, before
// the flow is posted.
func (f *flow) blocksForHead() *memory.Blocks {
	l, isBlocks := f.list.(*blockList)
	if !isBlocks || !f.pullsToLocalGPU() || !f.region.mem.IsOne() {
		return nil
	}
	if blocks := l.whole(); gpu.WantsHead(blocks) {
		return blocks
	}
	return nil
}

// packHead packs the head of a flow that awaits one, and posts it.
func (f *flow) packHead(device *gpu.Device, blocks *memory.Blocks) {
	head := device.PackHead(blocks)
	if !f.peer.post(func() { f.takeHead(head) }) {
		head.Drop()
	}
}

// takeHead is the command that gives a flow its head, which may be nil.
func (f *flow) takeHead(head *gpu.Head) {
	if f.stage == stopped {
		head.Drop()
		return
	}
	f.head = head
	f.awaitsHead = false
	if f.reader != nil {
		f.peer.reading.add(f)
	}
}
