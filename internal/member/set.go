package member

import (
	"iter"
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Set has a bit for each rank. It is immutable, so states are cheap to copy, and equal sets are ==.
type Set string

// Has reports whether rank is in s.
func (s Set) Has(rank int) bool { return rank/8 < len(s) && s[rank/8]>>(rank%8)&1 != 0 }

// With returns s and one more rank.
func (s Set) With(rank int) Set {
	if s.Has(rank) {
		return s
	}
	b := make([]byte, max(len(s), rank/8+1))
	copy(b, s)
	b[rank/8] |= 1 << (rank % 8)
	return Set(b)
}

// Union returns the ranks in either set.
func (s Set) Union(other Set) Set {
	if len(s) < len(other) {
		s, other = other, s
	}
	var b []byte
	for i := range len(other) {
		if other[i]&^s[i] != 0 {
			if b == nil {
				b = []byte(s)
			}
			b[i] |= other[i]
		}
	}
	if b == nil {
		return s
	}
	return Set(b)
}

// Count returns the number of ranks in s.
func (s Set) Count() (n int) {
	for i := range len(s) {
		n += bits.OnesCount8(s[i])
	}
	return n
}

// All yields the ranks in s, in rising order.
func (s Set) All() iter.Seq[int] { return where(8*len(s), s.Has) }

// Outside yields the ranks below size that are not in s.
func (s Set) Outside(size int) iter.Seq[int] {
	return where(size, func(rank int) bool { return !s.Has(rank) })
}

// Fields implements wire.Message.
func (s *Set) Fields(c *wire.Codec) { c.String((*string)(s)) }

func where(size int, wanted func(rank int) bool) iter.Seq[int] {
	return func(yield func(int) bool) {
		for rank := range size {
			if wanted(rank) && !yield(rank) {
				return
			}
		}
	}
}

func setWhere(size int, wanted func(rank int) bool) Set {
	var b []byte
	for rank := range where(size, wanted) {
		b = append(b, make([]byte, rank/8+1-len(b))...)
		b[rank/8] |= 1 << (rank % 8)
	}
	return Set(b)
}
