package liveness

import "github.com/tutti-ccl/tutti/internal/wire"

// frameKind says what a frame is for. Its value is part of the wire format.
type frameKind uint8

// The frames of a control connection.
const (
	challengeFrame    frameKind = iota + 1 // comes first each way; Payload is a nonce that the other end's proofs must cover
	heartbeatFrame                         // says nothing more
	openFrame                              // asks for a channel; Number is the sender's rank, and Payload its proof of the secret
	openedFrame                            // grants one, with the same fields
	messageFrame                           // Payload is a Handler's message
	closedFrame                            // the sender's Endpoint is closed
	wantLifelineFrame                      // asks the receiver to dial a connection for the sender's lifeline
)

// The frames of a lifeline. Only its owner sends them.
const (
	lifelineFrame  frameKind = iota + 16 // comes first; Number is the lifeline's
	revokeFrame                          // revokes it for one channel
	revokeAllFrame                       // revokes it for all
)

// frame is the unit of both kinds of connection.
type frame struct {
	Kind     frameKind
	From, To uint64 // the tokens of the sender's rank and the receiver's, if the frame concerns a channel
	Number   uint64
	Payload  []byte
}

// Fields implements wire.Message.
func (f *frame) Fields(c *wire.Codec) {
	wire.Number(c, &f.Kind)
	wire.Number(c, &f.From)
	wire.Number(c, &f.To)
	wire.Number(c, &f.Number)
	c.Bytes(&f.Payload)
}

// channelID returns the receiver's name for the channel that a frame concerns.
func (f *frame) channelID() channelID { return channelID{local: f.To, remote: f.From} }
