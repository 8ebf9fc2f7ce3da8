package onesided

import (
	"cmp"
	"slices"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/rma"
)

// MaxBuffers is the most buffers in one region. The descriptors of all must fit in one frame.
const MaxBuffers = 1024

// placement says where a region's bytes are: in one view, or in a view for each layer.
type placement struct {
	views  []memory.View
	layout Layout // with its strides filled in
	size   int    // the end of the last view, among the region's offsets
}

// placeWhole checks the layout of a region that lies in one view.
func placeWhole(view memory.View, layout Layout) (p placement, err error) {
	if !view.Valid() || view.Length == 0 {
		return p, invalid("%d elements at address %p", view.Length, view.Data)
	}
	p = placement{views: []memory.View{view}, size: view.Size()}
	p.layout, err = layout.withType(view.Type).within(view.Size())
	return p, err
}

// placeLayers checks the layout of a region that has a view for each layer. If they are evenly spaced parts of one
// buffer, it returns that buffer, which takes only one export and one kernel launch.
func placeLayers(layers []memory.View, layout Layout) (p placement, err error) {
	switch {
	case len(layers) == 0 || len(layers) > MaxBuffers:
		return p, invalid("%d layers, where a region takes 1 to %d", len(layers), MaxBuffers)
	case layout.Layers != 0 && layout.Layers != len(layers) || layout.LayerStride != 0:
		return p, invalid("the layout %+v of %d buffers should leave Layers and LayerStride at 0", layout, len(layers))
	}
	layout.Layers = 1
	if layout.Blocks == 1 {
		layout.BlockStride = 0
	}
	for i, view := range layers {
		if view.Type != layers[0].Type || view.Device != layers[0].Device {
			return p, invalid("layer %d differs from layer 0 in its type or its device", i)
		}
		if p, err = placeWhole(view, layout); err != nil {
			return p, err
		}
	}
	layout = p.layout
	layout.Layers = len(layers)
	reach := layout.offset(0, layout.Blocks-1) + layout.BlockSize
	if err := checkApart(layers, &layout, reach); err != nil {
		return p, err
	}
	if stride, joined := commonStride(layers, reach); joined {
		layout.LayerStride = stride
		if whole, err := placeWhole(bytesOf(layers[0], (len(layers)-1)*stride+reach), layout); err == nil {
			return whole, nil
		}
	}
	layout.LayerStride = reach + 1 // as rma.Segments requires
	p = placement{layout: layout, size: layout.offset(len(layers)-1, 0) + reach}
	for _, view := range layers {
		p.views = append(p.views, bytesOf(view, reach))
	}
	return p, nil
}

// bytesOf returns a view of some bytes from the start of another on.
func bytesOf(view memory.View, size int) memory.View {
	view.Type, view.Length = elem.Uint8, size
	return view
}

func distance(from, to memory.View) int { return int(uintptr(to.Data) - uintptr(from.Data)) }

// commonStride reports whether layers, each of which spans reach bytes, follow each other at one stride in one
// allocation. Layers whose spans overlap are surely in one.
func commonStride(layers []memory.View, reach int) (stride int, joined bool) {
	if len(layers) == 1 {
		return reach, true
	}
	stride = distance(layers[0], layers[1])
	for i := range layers {
		if distance(layers[0], layers[i]) != i*stride {
			return 0, false
		}
	}
	return stride, stride > 0 && (stride < reach || rma.SameAllocation(layers[0], layers[len(layers)-1]))
}

// checkApart refuses layers that share bytes. Their spans may overlap, if the blocks of each lie in the gaps of the others.
func checkApart(layers []memory.View, layout *Layout, reach int) error {
	sorted := slices.SortedFunc(slices.Values(layers), func(a, b memory.View) int { return cmp.Compare(0, distance(a, b)) })
	for i, first := range sorted {
		for _, later := range sorted[i+1:] {
			apart := distance(first, later)
			if apart >= reach {
				break
			}
			if phase := apart % layout.BlockStride; phase < layout.BlockSize || phase > layout.BlockStride-layout.BlockSize {
				return invalid("the layers at %p and %p overlap", first.Data, later.Data)
			}
		}
	}
	return nil
}

// stride returns the distance between the views, among the region's offsets.
func (p *placement) stride() int {
	if len(p.views) == 1 {
		return p.size
	}
	return p.layout.LayerStride
}

// spans returns the offsets of all bytes.
func (p *placement) spans() (spans []span) {
	for i, view := range p.views {
		spans = append(spans, span{i * p.stride(), i*p.stride() + view.Size()})
	}
	return spans
}
