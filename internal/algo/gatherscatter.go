package algo

// Gather and Scatter are linear: each block goes as one message over the link between its rank and the root. Each byte has
// one sender and one receiver, so there is nothing to share or to combine.
//
// In the vector forms a rank other than the root knows only its own count. So no choice here may depend on a size, and a
// block is not cut into chunks.

func gather(b *builder) {
	if !b.isRoot() {
		size := b.ownBlockSize()
		b.setStride(size, size)
		b.send(int(b.Root), src, whole(size))
		return
	}
	blocks, largest := b.blocks(b.Dst)
	b.setStride(largest, largest)
	b.reserve(b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		b.recv(rank, dst.Plus(blocks[rank].start), whole(blocks[rank].size))
	}
	b.copy(dst.Plus(blocks[b.rank].start), src, whole(blocks[b.rank].size))
}

func scatter(b *builder) {
	if !b.isRoot() {
		size := b.ownBlockSize()
		b.setStride(size, size)
		b.recv(int(b.Root), dst, whole(size))
		return
	}
	blocks, largest := b.blocks(b.Src)
	b.setStride(largest, largest)
	b.reserve(b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		b.send(rank, src.Plus(blocks[rank].start), whole(blocks[rank].size))
	}
	b.copy(dst, src.Plus(blocks[b.rank].start), whole(blocks[b.rank].size))
}

func (b *builder) ownBlockSize() int {
	if b.Kind.Pairwise() {
		return b.Own * b.Type.Size()
	}
	return b.bytes()
}
