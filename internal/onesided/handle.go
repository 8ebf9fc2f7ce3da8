package onesided

import (
	"encoding/base64"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Handle names a region, or a grant on it, for one life of its agent and one registration of its name.
type Handle struct{ ref regionRef }

// regionRef is the content of a Handle. It is a [wire.Message].
type regionRef struct {
	address, name string // of the agent, and of the region
	incarnation   uint64 // tells the agent from an earlier or later one at its address
	generation    uint64 // tells the region from an earlier or later one of its name
	grant         uint64 // the id of a Grant, or defaultGrant
	size          int
	layout        Layout
	blocksOnly    bool // it was registered layer by layer, so its offsets mean nothing to the application
}

// Peer returns the address of the region's agent.
func (h Handle) Peer() string { return h.ref.address }

// Name returns the region's name.
func (h Handle) Name() string { return h.ref.name }

// Size returns the region's size in bytes.
func (h Handle) Size() int {
	if l := &h.ref.layout; h.ref.blocksOnly {
		return l.Layers * l.Blocks * l.BlockSize
	}
	return h.ref.size
}

// Layout returns the region's layout.
func (h Handle) Layout() Layout {
	l := h.ref.layout
	if h.ref.blocksOnly {
		l.LayerStride = 0
	}
	return l
}

func (h Handle) String() string { return fmt.Sprintf("%q at %s", h.ref.name, h.ref.address) }

// handleFormat is the version number with which an encoded handle begins.
const handleFormat = 2

func (r *regionRef) Fields(c *wire.Codec) {
	format := handleFormat
	wire.Number(c, &format)
	c.String(&r.address)
	c.String(&r.name)
	for _, number := range [...]*uint64{&r.incarnation, &r.generation, &r.grant} {
		wire.Number(c, number)
	}
	wire.Number(c, &r.size)
	r.layout.fields(c)
	c.Bool(&r.blocksOnly)
	filled, err := r.layout.within(r.size)
	c.Require(format == handleFormat && (err == nil && filled == r.layout || *r == regionRef{}))
}

// MarshalText implements [encoding.TextMarshaler].
func (h Handle) MarshalText() ([]byte, error) {
	return base64.RawURLEncoding.AppendEncode(nil, wire.Encode(&h.ref)), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (h *Handle) UnmarshalText(text []byte) error {
	var ref regionRef
	data, err := base64.RawURLEncoding.AppendDecode(nil, text)
	if err != nil || wire.Decode(data, &ref) != nil {
		return inCall(invalid("this is not the text of a handle"), "UnmarshalText")
	}
	h.ref = ref
	return nil
}
