package operation

import "slices"

// Layout cuts a buffer into one block per rank, in elements. Without Offsets the
// blocks lie end to end; without Counts each has the call's Count.
type Layout struct{ Counts, Offsets []int }

// Equal reports whether two layouts have the same counts and offsets.
func (l *Layout) Equal(other *Layout) bool {
	return slices.Equal(l.Counts, other.Counts) && slices.Equal(l.Offsets, other.Offsets)
}

// Shape is a collective without its buffers. It is all that a plan depends on, and so is the key of the plan cache.
type Shape struct {
	Call
	Src, Dst Layout
	Own      int  // of a pairwise call: the elements in this rank's own block
	InPlace  bool // the buffers overlap
}

// Clone returns a shape that shares no memory with s.
func (s *Shape) Clone() Shape {
	clone := func(l Layout) Layout { return Layout{slices.Clone(l.Counts), slices.Clone(l.Offsets)} }
	return Shape{Call: s.Call, Src: clone(s.Src), Dst: clone(s.Dst), Own: s.Own, InPlace: s.InPlace}
}

// Equal reports whether two shapes have the same plan.
func (s *Shape) Equal(other *Shape) bool {
	return s.Call == other.Call && s.InPlace == other.InPlace &&
		(!s.Kind.Vector() || s.Own == other.Own && s.Src.Equal(&other.Src) && s.Dst.Equal(&other.Dst))
}

// Fingerprint hashes what must be the same on every rank: the call, and the counts of its blocks if all ranks know them.
func (s *Shape) Fingerprint() uint64 {
	if !s.Kind.Vector() || s.Kind.Pairwise() {
		return s.Call.Fingerprint(nil)
	}
	if dst, _ := s.Kind.Roles(true); dst == Blocked {
		return s.Call.Fingerprint(s.Dst.Counts)
	}
	return s.Call.Fingerprint(s.Src.Counts)
}

// Hash is the same for equal shapes.
func (s *Shape) Hash() uint64 {
	hash := Mix(s.Call.Fingerprint(s.Src.Counts), uint64(s.Own))
	for _, list := range [...][]int{s.Src.Offsets, s.Dst.Counts, s.Dst.Offsets} {
		hash = MixAll(hash, list)
	}
	if s.InPlace {
		return ^hash
	}
	return hash
}
