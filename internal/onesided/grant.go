package onesided

import (
	"fmt"
	"slices"
	"sort"
)

// Grant opens some blocks of a region to whoever has its handle, until it is revoked.
type Grant struct {
	region *Region
	id     uint64 // unique among the region's live grants
	name   string // or empty
	access Access
	spans  []span // the bytes that it opens: in order, and merged where they touch
	blocks bitmap // the blocks that it opens, or nil if only the spans tell

	// The region's lock guards the rest.
	flows flowList // those that it has admitted
	lease lease
	ended bool // it admits no more flows
}

var errGrantEnded = errorOfKind("the grant has expired, or has been revoked", ErrRevoked)

// span is the bytes of a region from start up to, but not including, end.
type span struct{ start, end int }

// Grant opens blocks, in all layers, for pulls or for pushes too. A [ReadOnly] region grants only pulls.
func (r *Region) Grant(access Access, blocks []int) (*Grant, error) {
	g, err := r.newGrant(access, blocks)
	if err == nil {
		err = r.addGrant(g)
	}
	if err != nil {
		return nil, inCall(err, "grant blocks of %q", r.ref.name)
	}
	return g, nil
}

func (r *Region) newGrant(access Access, blocks []int) (*Grant, error) {
	layout := &r.ref.layout
	switch {
	case access != ReadOnly && access != Writable:
		return nil, invalid("a grant is ReadOnly or Writable")
	case access == Writable && r.access == ReadOnly:
		return nil, ErrReadOnly
	}
	if err := layout.check(blocks); err != nil {
		return nil, err
	}
	g := &Grant{region: r, access: access, spans: layout.spans(blocks), blocks: newBitmap(layout.Blocks, len(blocks))}
	if g.blocks != nil {
		for _, block := range blocks {
			g.blocks.add(block)
		}
	}
	return g, nil
}

// addGrant gives a new grant its id, and puts it in force.
func (r *Region) addGrant(g *Grant) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.gone != nil {
		return r.gone
	}
	r.lastGrant++
	g.id = r.lastGrant
	if g.name != "" {
		g.id = idOfName(g.name)
	}
	if r.grants[g.id] != nil {
		return invalid("the name is taken")
	}
	r.grants[g.id] = g
	g.restartLease()
	return nil
}

// spans returns the bytes of some blocks, in all layers.
func (l *Layout) spans(blocks []int) (spans []span) {
	blocks = slices.Compact(slices.Sorted(slices.Values(blocks)))
	for layer, i := range walk(l.Layers, len(blocks), l.blockMajor()) {
		start := l.offset(layer, blocks[i])
		if last := len(spans) - 1; last >= 0 && spans[last].end == start {
			spans[last].end += l.BlockSize
		} else {
			spans = append(spans, span{start, start + l.BlockSize})
		}
	}
	return spans
}

// Handle returns the handle through which a peer uses the grant.
func (g *Grant) Handle() Handle {
	h := g.region.Handle()
	h.ref.grant = g.id
	return h
}

// Revoke ends the grant and its flows, and returns once those have let go of the region.
func (g *Grant) Revoke() { g.revoke(errorOfKind("its owner has revoked the grant", ErrRevoked)) }

func (g *Grant) revoke(why error) {
	r := g.region
	r.mu.Lock()
	g.end()
	flows := slices.Collect(g.flows.all())
	r.mu.Unlock()
	abortAll(flows, why)
	r.forget(g)
}

// end closes the grant to new flows. The caller holds the region's lock.
func (g *Grant) end() {
	g.ended = true
	g.lease.stop()
}

// opensBlock reports whether the region has a block, and the grant opens it. A grant opens the same blocks in each layer.
func (g *Grant) opensBlock(block int) bool {
	layout := &g.region.ref.layout
	if g.id == defaultGrant || block >= layout.Blocks {
		return block < layout.Blocks
	}
	offset := layout.offset(0, block)
	return g.spanAt(offset).covers(offset, layout.BlockSize)
}

// notOpen is the refusal of bytes that a grant does not open.
func notOpen(offset, size int) error {
	return fmt.Errorf("%w: %d bytes at offset %d are not all open to this handle", ErrOutOfBounds, size, offset)
}

// spanAt returns the last span that starts at or before an offset, or an empty one.
func (g *Grant) spanAt(offset int) span {
	after := sort.Search(len(g.spans), func(i int) bool { return g.spans[i].start > offset })
	if after == 0 {
		return span{}
	}
	return g.spans[after-1]
}

func (s span) covers(offset, size int) bool {
	return offset >= s.start && size > 0 && size <= s.end-offset
}
