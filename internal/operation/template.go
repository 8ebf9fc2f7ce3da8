package operation

import "github.com/tutti-ccl/tutti/internal/elem"

// Template stands for a valid operation on host memory, apart from where its buffers are. An operation that matches it is valid too, and
// has the same Shape. Programs repeat their calls, and matching takes a fifth of the time that Check does.
type Template struct {
	kind                 Kind
	dstType, srcType     elem.Type
	inPlace              bool
	dstLength, srcLength int
	reduction            Reduction
	rank, tag            int

	dstSize, srcSize uintptr
	distance         uintptr // from the source to the destination, if they overlap
}

// TemplateOf returns the template of an operation that has passed Check. It reports false if the operation is of a sort that has none.
func TemplateOf(op *Op, checked *Checked) (Template, bool) {
	return Template{
		kind: op.Kind, dstType: op.Dst.Type, srcType: op.Src.Type, inPlace: checked.InPlace,
		dstLength: op.Dst.Length, srcLength: op.Src.Length, reduction: op.Reduction, rank: op.Rank, tag: op.Tag,
		dstSize: usedSize(checked.Out != nil, op.Dst.Size()), srcSize: usedSize(checked.In != nil, op.Src.Size()),
		distance: uintptr(op.Dst.Data) - uintptr(op.Src.Data),
	}, !op.Kind.Vector() && !op.AnySource && op.Quantization.Exact()
}

func usedSize(used bool, size int) uintptr {
	if used {
		return uintptr(size)
	}
	return 0
}

// Matches reports whether an operation differs from the template's only in the addresses of its buffers, and those are as valid.
func (t *Template) Matches(op *Op) bool {
	if op.Kind != t.kind || op.Rank != t.rank || op.Dst.Length != t.dstLength || op.Src.Length != t.srcLength ||
		op.Dst.Type != t.dstType || op.Src.Type != t.srcType || op.Reduction != t.reduction || op.Tag != t.tag ||
		op.AnySource || !op.Quantization.Exact() || op.Dst.Device|op.Src.Device != 0 {
		return false
	}
	dst, src := uintptr(op.Dst.Data), uintptr(op.Src.Data)
	switch {
	case dst == 0 && t.dstSize != 0, src == 0 && t.srcSize != 0:
		return false
	case t.inPlace:
		return dst-src == t.distance
	}
	return max(dst, src) >= min(dst+t.dstSize, src+t.srcSize)
}
