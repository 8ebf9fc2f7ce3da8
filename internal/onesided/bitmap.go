package onesided

// bitmap is a set of block numbers. A nil bitmap is empty.
type bitmap []uint64

// newBitmap returns an empty set for that many members, which are all less than among.
// It returns nil if they are so few that a bitmap would cost more than to sort and search them.
func newBitmap(among, members int) bitmap {
	if among > 1024*members {
		return nil
	}
	return make(bitmap, among/64+1)
}

func (m bitmap) add(block int) { m[uint(block)/64] |= 1 << (uint(block) % 64) }

func (m bitmap) has(block int) bool {
	word := uint(block) / 64
	return word < uint(len(m)) && m[word]>>(uint(block)%64)&1 != 0
}
