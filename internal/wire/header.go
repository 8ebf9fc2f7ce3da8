package wire

import "github.com/tutti-ccl/tutti/internal/operation"

// Version changes with anything that two ranks must agree on: these formats,
// the layout of shared memory, the algorithms and the cost model.
const Version = 9

// Frame says what a frame on a link is for.
type Frame uint64

// A point-to-point message is one Eager frame, or goes by rendezvous: an RTS (request to send) is answered
// by a CTS (clear to send) and followed by Data, unless the RTS has carried the message.
const (
	Eager  Frame = iota + 1 // a whole message, paid for with credit
	RTS                     // announces a message, and carries it only if it is small and tagged
	CTS                     // asks for the message whose RTS had the number Seq
	Data                    // the next part of the oldest message that has had its CTS
	Credit                  // returns Count bytes of credit
)

// Signature is the call signature that goes with every piece of data, so that its receiver can detect a mismatch.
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
