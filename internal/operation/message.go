package operation

import "unsafe"

// Message is all that the fast path needs of a valid Send or Recv on host memory that names its peer.
type Message struct {
	Record // whose Seq is left to the fast path
	Peer   int
	Data   []byte
}

// AsMessage fills in m, which must be zero, if op is such a message among size ranks. It is a short cut for Check, and leaves all else to that.
func (op *Op) AsMessage(size int, m *Message) bool {
	buffer := &op.Src
	if op.Kind == Recv {
		buffer = &op.Dst
	}
	s := side{Role: Whole}
	if !op.Kind.PointToPoint() || op.AnySource || uint(op.Rank) >= uint(size) || op.Tag < 0 || !op.Quantization.Exact() || !s.takeWhole(buffer) {
		return false
	}
	m.Kind, m.Type, m.Count, m.Digest = op.Kind, buffer.Type, int64(buffer.Length), uint64(op.Tag)
	m.Peer, m.Data = op.Rank, buffer.Bytes()
	return true
}

// AsMessage fills in m for a Send or a Recv that has been checked.
func (c *Checked) AsMessage(m *Message) {
	data := c.In
	if c.Kind == Recv {
		data = c.Out
	}
	c.FillRecord(&m.Record, 0)
	m.Peer, m.Data = c.Peer, unsafe.Slice((*byte)(data), int(c.Count)*c.Type.Size())
}
