package onesided

import (
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The frames between two agents. A header's Seq is the number of the flow or lookup that it is about.
//
// An initiator opens a flow and lists its pieces, all of which the target checks before a byte moves.
// The source then sends the data, or offers it for the destination to read. What has been read is
// good only if the source still held it afterwards, so the destination says that it has all, and the source agrees.
//
//	pull:          open, list →   ← data or offer   have →   ← end
//	push, sent:    open, list, data →                        ← end
//	push, offered: open, list, offer →     ← have   seal →   ← end
//
// The target may end a flow at any time, and does so when the initiator aborts it.
const (
	openFrame wire.Frame = iota + 1
	listFrame
	dataFrame
	offerFrame
	streamFrame // the destination cannot read after all, and asks for data from byte Count on
	haveFrame
	sealFrame
	abortFrame
	endFrame

	lookupFrame
	foundFrame
	forgetFrame // the memory that was offered under the generation Seq is gone
	beatFrame
	leaveFrame // the sender will open no more flows; Count is 1 if its agent is closing
)

// maxControl bounds the payload of every frame but list and data.
const maxControl = MaxNote + 2048

type opening struct {
	Push              bool
	Name              string
	Generation, Grant uint64
	Pieces            int
	Notify            bool
	Note              []byte
}

func (o *opening) Fields(c *wire.Codec) {
	c.Bool(&o.Push)
	c.String(&o.Name)
	wire.Number(c, &o.Generation)
	wire.Number(c, &o.Grant)
	wire.Number(c, &o.Pieces)
	c.Bool(&o.Notify)
	c.Bytes(&o.Note)
	c.Require(o.Pieces >= 0 && o.Pieces <= MaxPieces && len(o.Name) <= maxName)
}

// outcome ends a flow or a lookup.
type outcome struct {
	Code  int // in refusals
	Words string
	Found *reference
}

func outcomeOf(err error) *outcome {
	if err == nil {
		return new(outcome)
	}
	return &outcome{Code: refusalCode(err), Words: err.Error()}
}

func (o *outcome) Fields(c *wire.Codec) {
	wire.Number(c, &o.Code)
	c.String(&o.Words)
	wire.Optional(c, &o.Found)
	c.Require(o.Code >= 0 && o.Code < len(refusals))
}

func (o *outcome) err() error {
	if o.Code == 0 {
		return nil
	}
	return describe(o.Words, refusals[o.Code])
}

// text is a message of one string.
type text string

func (t *text) Fields(c *wire.Codec) { c.String((*string)(t)) }
