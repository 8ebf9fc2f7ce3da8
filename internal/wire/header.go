// Package wire defines what ranks say to each other: frame headers, the
// encoding of control messages, and the handshake that opens every connection.
package wire

import "github.com/tutti-ccl/tutti/internal/operation"

// Version changes with anything that two ranks must agree on: these formats,
// the layout of shared memory, the algorithms and the cost model.
const Version = 4

// Frame says what a frame on a link is for.
type Frame uint64

// A message is one Eager frame, or an Offer that is answered by Accept and
// followed by Data, unless the Offer has carried it.
const (
	Eager  Frame = iota + 1 // a whole message, paid for with credit
	RTS                     // announces a message, and carries it only if it is small and tagged
	CTS                     // asks for the offer whose number is Seq
	Data                    // the next part of the oldest accepted message
	Credit                  // returns Count bytes of credit
)

// Signature goes with every piece of data, so that its receiver can check the call.
type Signature struct {
	operation.Record
	Factor float64 // the sender's factor in a ScaledSum
}

// Header begins each frame on a link. It travels as it lies in memory, which
// is the same on every supported processor.
type Header struct {
	Signature
	Frame Frame
}
