package onesided

import (
	"github.com/tutti-ccl/tutti/internal/wire"
)

// These are the frames between two agents. A header's Seq is the number of the flow or lookup that it is about.
//
// An initiator opens a flow and sends its list, all of which the target checks before a byte moves. The source then
// sends the data (eager), or a descriptor with which the destination reads it (rendezvous). What has been read is good
// only if the source still held it afterwards. So the destination says that it is done, and the source confirms.
// listing.go explains when a list may be withheld.
// In this table the initiator is on the left:
//
//	pull:              open, list →               ← data or descriptor   done →      ← end
//	pull, withheld:    open →                     ← descriptor           done →      ← end
//	push, eager:       open, list, data →                                            ← end
//	push, rendezvous:  open, list, descriptor →   ← done                 confirm →   ← end
//
// The target may end a flow at any time, and does so when the initiator aborts it.
const (
	openFrame       wire.Frame = iota + 1 // an openMessage
	listFrame                             // the next entries of the list
	dataFrame                             // the next chunk
	descriptorFrame                       // an rma.Export, which has a descriptor for each segment
	fallbackFrame                         // the destination cannot read after all, and asks for eager data from byte Count on
	doneFrame                             // the destination has all the data
	confirmFrame                          // the source of a push has held its region throughout
	abortFrame                            // the initiator has given up
	endFrame                              // the target's result

	lookupFrame       // a region's name
	lookupResultFrame // the result of the lookup
	unmapFrame        // the receiver should unmap the memory that has the key Seq
	heartbeatFrame
	unlinkFrame // the sender will open no more flows; Count is 1 if its agent is closing

	listRequestFrame // the target needs the list that was withheld
)

// maxControl bounds the payload of every frame but list, descriptor and data.
const maxControl = MaxNote + 2048

// openMessage starts a transfer.
type openMessage struct {
	Push              bool
	Name              string // of the target's region, or empty for a note without data
	Generation, Grant uint64
	RegionSize        int         // of the target's region, as the handle has it
	Entries           int         // how many the list has
	Size              int         // how many bytes it moves
	Shape             *blockShape // nil if its entries are pieces
	Withheld          bool        // the list follows only if it is needed
	Renew             bool        // the grant's lease starts over
	Notify            bool
	Note              []byte
}

func (o *openMessage) Fields(c *wire.Codec) {
	c.Bool(&o.Push)
	c.String(&o.Name)
	wire.Number(c, &o.Generation)
	wire.Number(c, &o.Grant)
	wire.Number(c, &o.RegionSize)
	wire.Number(c, &o.Entries)
	wire.Number(c, &o.Size)
	wire.Optional(c, &o.Shape)
	c.Bool(&o.Withheld)
	c.Bool(&o.Renew)
	c.Bool(&o.Notify)
	c.Bytes(&o.Note)
	c.Require(o.Entries >= 0 && o.Entries <= MaxPieces && len(o.Name) <= maxName)
	c.Require(o.Size >= o.Entries && (o.Size == 0 || o.Entries > 0))
	c.Require(o.Shape == nil || o.Entries == 0 || o.Shape.layers <= MaxPieces/o.Entries)
}

// result ends a flow or a lookup.
type result struct {
	Code    int        // an index into wireErrors, and 0 for success
	Message string     // the error's message
	Found   *regionRef // set by a lookup that succeeds
}

func resultOf(err error) *result {
	if err == nil {
		return new(result)
	}
	return &result{Code: wireErrorCode(err), Message: err.Error()}
}

func (o *result) Fields(c *wire.Codec) {
	wire.Number(c, &o.Code)
	c.String(&o.Message)
	wire.Optional(c, &o.Found)
	c.Require(o.Code >= 0 && o.Code < len(wireErrors))
}

func (o *result) err() error {
	if o.Code == 0 {
		return nil
	}
	return errorOfKind(o.Message, wireErrors[o.Code])
}

// textMessage is a message of one string.
type textMessage string

func (t *textMessage) Fields(c *wire.Codec) { c.String((*string)(t)) }
