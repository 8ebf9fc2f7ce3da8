package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// MaxMessage bounds a control message. The largest is the peer table of a whole job.
const MaxMessage = 16 << 20

// ErrMalformed reports a message that does not decode.
var ErrMalformed = errors.New("malformed message")

// A Message lists its fields to a Codec, which either writes or reads them.
// One list serves both directions, so the two cannot drift apart.
type Message interface{ Fields(c *Codec) }

// Codec encodes or decodes the fields of a Message.
type Codec struct {
	data     []byte
	decoding bool
	failed   bool
}

// Append adds m to data, behind its length.
func Append(data []byte, m Message) []byte {
	c := Codec{data: append(data, 0, 0, 0, 0)}
	m.Fields(&c)
	binary.LittleEndian.PutUint32(c.data[len(data):], uint32(len(c.data)-len(data)-4))
	return c.data
}

// Write sends one message.
func Write(w io.Writer, m Message) error {
	_, err := w.Write(Append(nil, m))
	return err
}

// Read receives one message.
func Read(r io.Reader, m Message) error {
	var prefix [4]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint32(prefix[:])
	if size > MaxMessage {
		return fmt.Errorf("%w: %d bytes long", ErrMalformed, size)
	}
	// Memory is taken as the bytes come, so a false length costs nothing.
	data, err := io.ReadAll(io.LimitReader(r, int64(size)))
	if err != nil {
		return err
	}
	if len(data) < int(size) {
		return io.ErrUnexpectedEOF
	}
	return Decode(data, m)
}

// Encode returns m without its length, for a frame to carry.
func Encode(m Message) []byte { return AppendEncoded(nil, m) }

// AppendEncoded adds what Encode returns to data.
func AppendEncoded(data []byte, m Message) []byte {
	c := Codec{data: data}
	m.Fields(&c)
	return c.data
}

// Decode undoes Encode.
func Decode(data []byte, m Message) error {
	c := Codec{data: data, decoding: true}
	m.Fields(&c)
	if c.failed || len(c.data) > 0 {
		return ErrMalformed
	}
	return nil
}

// Require fails a decoding unless ok.
func (c *Codec) Require(ok bool) { c.failed = c.failed || !ok }

// Number codes an integer of any type.
func Number[T ~int | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint64](c *Codec, v *T) {
	if !c.decoding {
		c.data = binary.AppendUvarint(c.data, uint64(*v))
		return
	}
	value, n := binary.Uvarint(c.data)
	c.Require(n > 0 && uint64(T(value)) == value)
	*v = T(value)
	c.data = c.data[max(n, 0):]
}

// Bool codes a boolean.
func (c *Codec) Bool(v *bool) {
	var bit uint8
	if *v {
		bit = 1
	}
	Number(c, &bit)
	if c.decoding {
		*v = bit != 0
	}
}

// length codes the length of something that takes at least a byte per item.
func (c *Codec) length(n int) int {
	Number(c, &n)
	if c.decoding && (n < 0 || n > min(len(c.data), math.MaxInt32)) {
		c.failed = true
		return 0
	}
	return n
}

// Bytes codes a byte string. A decoded one shares the message's memory.
func (c *Codec) Bytes(v *[]byte) {
	n := c.length(len(*v))
	if c.decoding {
		*v = slices.Clip(c.data[:n])
		c.data = c.data[n:]
	} else {
		c.data = append(c.data, *v...)
	}
}

// String codes a string.
func (c *Codec) String(v *string) {
	b := []byte(*v)
	c.Bytes(&b)
	if c.decoding {
		*v = string(b)
	}
}

// List codes a slice, each item through each.
func List[T any](c *Codec, v *[]T, each func(*Codec, *T)) {
	n := c.length(len(*v))
	if c.decoding {
		*v = nil
	}
	for i := 0; i < n && !c.failed; i++ {
		if c.decoding {
			*v = append(*v, *new(T))
		}
		each(c, &(*v)[i])
	}
}

// Optional codes a message that may be nil.
func Optional[T any, P interface {
	*T
	Message
}](c *Codec, v *P) {
	present := *v != nil
	c.Bool(&present)
	if c.decoding {
		*v = nil
		if present {
			*v = new(T)
		}
	}
	if present {
		(*v).Fields(c)
	}
}

// Record codes the record of an operation.
func Record(c *Codec, r *operation.Record) {
	Number(c, &r.Kind)
	Number(c, &r.Type)
	Number(c, &r.Op)
	c.Bool(&r.Direct)
	Number(c, &r.Bits)
	c.Bool(&r.Feedback)
	Number(c, &r.Root)
	Number(c, &r.Count)
	Number(c, &r.Seq)
	Number(c, &r.Digest)
}
