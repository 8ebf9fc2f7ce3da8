package member

import (
	"encoding/binary"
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
	if other == "" || s.holds(other) {
		return s
	}
	if other.holds(s) {
		return other
	}
	b := append(make([]byte, 0, len(s)+7), s...)
	for i := 0; i < len(other); i += 8 {
		binary.LittleEndian.PutUint64(b[i:i+8], s.word(i)|other.word(i))
	}
	return Set(b)
}

func (s Set) holds(other Set) bool {
	if len(s) < len(other) || s == other {
		return s == other
	}
	for i := 0; i < len(other); i += 8 {
		if other.word(i)&^s.word(i) != 0 {
			return false
		}
	}
	return true
}

// word returns the 64 ranks from a byte on.
func (s Set) word(at int) uint64 {
	if at+8 <= len(s) {
		return binary.LittleEndian.Uint64([]byte(s[at : at+8]))
	}
	var tail [8]byte
	copy(tail[:], s[at:])
	return binary.LittleEndian.Uint64(tail[:])
}

// Count returns the number of ranks in s.
func (s Set) Count() (n int) {
	for i := 0; i < len(s); i += 8 {
		n += bits.OnesCount64(s.word(i))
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
