package communicator

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// whileOpen returns a context that also ends when Close begins.
func (c *Communicator) whileOpen(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(c.open, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// prepare checks what all calls that make a child have in common, with bad being the fault in their own arguments.
func (c *Communicator) prepare(ctx context.Context, where string, options CreateOptions, bad error) (*settings.Values, error) {
	values, err := options.load(where, c.settings)
	switch {
	case err != nil:
		return nil, err
	case ctx == nil:
		return nil, failure.Invalid(where, errNilContext)
	case bad != nil:
		return nil, failure.Invalid(where, bad)
	case c.open.Err() != nil:
		return nil, c.closedError()
	}
	if c.monitor.Repairable() {
		values.AssumeRepairable()
	}
	return values, options.reportValidated()
}

// childOf returns the birth of a child of some of this communicator's ranks, who
// meet at some of them. number tells it from others, where all know one.
func (c *Communicator) childOf(members []int, where string, values *settings.Values, number uint64) birth {
	epoch := operation.MixAll(operation.Mix(hashOf(where), number), members)
	seat := bootstrap.SlotAmong(members, c.rank)
	return birth{
		call: where, values: values, Slot: seat,
		parent: c, previous: members, reliance: monitor.ChildConditions{Members: members, Child: epoch},
		meeting: meeting{secret: c.secret, loopback: c.loopback, dial: func(ctx context.Context) (net.Conn, error) {
			return c.dialChildRendezvous(ctx, members[seat.Hub], epoch)
		}},
	}
}

func (c *Communicator) dialChildRendezvous(ctx context.Context, rank int, epoch uint64) (net.Conn, error) {
	<-c.monitorReady // long closed, since whoever asks has the communicator, but it orders what follows
	if rank < 0 || rank >= len(c.peers) {
		return nil, wire.ErrMalformed
	}
	if rank == c.rank { // a connection to itself would show in the time of a repair
		own, served := net.Pipe()
		go c.childRendezvous.Serve(served, wire.Hello{To: wire.Route{Epoch: epoch}})
		return own, nil
	}
	// A firewall can forge a refusal. If the rank has really gone, this communicator says so and ends ctx.
	return socket.RetryUntil(ctx, socket.LastingShortage, func() (net.Conn, error) { return c.dial(ctx, rank, wire.ChildRendezvous, epoch, netip.AddrPort{}) })
}

// wish is what each rank tells the others at the start of a Grow or a Split.
type wish struct {
	Call       [5]byte
	Nonce      uint64 // rank 0's tells this call from all others, whatever calls have failed before
	Color, Key int64  // of a Split
	Size       int64  // of a Grow, as is the rest
	ID         ID
	Given      bool  // the ID was the call's argument, and not just the last that this rank made
	Made       int64 // when it made it
}

// gatherWishes returns every rank's wish.
func (c *Communicator) gatherWishes(ctx context.Context, where string, own wish, options CreateOptions) ([]wish, error) {
	copy(own.Call[:], where)
	own.Nonce = wire.Random()
	size := binary.Size(own)
	dst, wishes := make([]byte, c.size*size), make([]wish, c.size)
	_, _ = binary.Encode(dst[c.rank*size:], binary.LittleEndian, own)
	gathering := AsRequest(c.Submit(ctx, allReduceBytes(dst, reduce.Or), SubmitOptions{})) // an AllGather may take a link to every host
	options.reportPlaced()
	err := gathering.Wait(context.Background())
	if err != nil {
		return nil, renamed(err, where)
	}
	_, _ = binary.Decode(dst, binary.LittleEndian, wishes)
	if other := slices.IndexFunc(wishes, func(w wish) bool { return w.Call != own.Call }); other >= 0 {
		return nil, c.differs(where, other, fmt.Sprintf("rank %d called %s, and rank %d did not", c.rank, where, other))
	}
	return wishes, nil
}

func (c *Communicator) differs(where string, other int, detail string) error {
	return c.errorContext(where).local(fmt.Errorf("%w: %s", failure.ErrMismatch, detail), other)
}

// allReduceBytes returns an AllReduce in place, for the library's own use.
func allReduceBytes(data []byte, op reduce.Op) []operation.Op {
	view := memory.View{Data: unsafe.Pointer(unsafe.SliceData(data)), Length: len(data), Type: elem.Uint8}
	return []operation.Op{{Kind: operation.AllReduce, Dst: view, Src: view, Reduction: operation.Reduction(op)}}
}
