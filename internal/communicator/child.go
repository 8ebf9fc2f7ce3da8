package communicator

import (
	"context"
	"encoding/binary"
	"errors"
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

// This file has what Grow, Shrink, Split and Repair have in common.
//
// A child makes its own links. New connections cost a few milliseconds,
// and spare the child whatever state a failure has left in its parent's.

// whileOpen returns a context that also ends when Close begins.
func (c *Communicator) whileOpen(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(c.open, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// prepareChild validates a call that makes a child, and returns the child's settings.
// argumentErr is what is wrong with the arguments that only this call takes, or nil.
func (c *Communicator) prepareChild(
	ctx context.Context, call string, options CreateOptions, argumentErr error,
) (*settings.Values, error) {
	values, err := options.load(call, c.settings)
	switch {
	case err != nil:
		return nil, err
	case ctx == nil:
		return nil, failure.Invalid(call, errNilContext)
	case argumentErr != nil:
		return nil, failure.Invalid(call, argumentErr)
	case c.open.Err() != nil:
		return nil, c.closedError()
	}
	if c.monitor.Repairable() {
		values.AssumeRepairable()
	}
	return values, options.reportValidated()
}

// childOf returns the creation of a child of some of this communicator's ranks, who register in a tree of their own.
// All of them give the same number, which tells the child from others of the same call and members.
func (c *Communicator) childOf(members []int, call string, values *settings.Values, number uint64) *creation {
	epoch := bootstrap.ChildEpoch(call, number, members)
	slot := bootstrap.SlotAmong(members, c.rank)
	dial := func(ctx context.Context) (net.Conn, error) {
		return c.dialChildRendezvous(ctx, members[slot.Node], epoch)
	}
	return &creation{
		call: call, settings: values, slot: slot, rendezvous: bootstrap.Rendezvous{Secret: c.secret, Loopback: c.loopback, Dial: dial},
		parent: c, previous: members, conditions: monitor.ChildConditions{Members: members, Child: epoch},
	}
}

// dialChildRendezvous reaches the tree node that a rank runs for the child with that epoch.
func (c *Communicator) dialChildRendezvous(ctx context.Context, rank int, epoch uint64) (net.Conn, error) {
	<-c.monitorReady // it was closed long ago, but a relay's goroutine needs the receive to see the peer table
	if rank < 0 || rank >= len(c.peers) {
		return nil, wire.ErrMalformed
	}
	if rank == c.rank { // a TCP connection to itself would show in the time of a repair
		own, served := net.Pipe()
		go c.childRendezvous.Serve(served, wire.Hello{To: wire.Route{Epoch: epoch}})
		return own, nil
	}
	// A firewall can forge a refusal, so the dial is retried. If the rank has really gone, the monitor says so and ctx ends.
	return socket.RetryUntil(ctx, socket.LastingShortage, func() (net.Conn, error) {
		return c.dial(ctx, rank, wire.ChildRendezvous, epoch, netip.AddrPort{})
	})
}

// childArguments is what each rank tells the others at the start of a Grow or a Split. Its layout is part of the wire format.
type childArguments struct {
	Call  [5]byte
	Nonce uint64 // random; rank 0's tells this call from all others, whatever calls have failed before

	// These are a Split's.
	Color, Key int64

	// These are a Grow's.
	Size  int64
	ID    bootstrap.ID
	Given bool  // the ID was the call's argument, and not just the last that this rank made
	Made  int64 // when this rank made the ID, if it was not given
}

// gatherArguments returns every rank's arguments. Its collective gives the call its place among the parent's.
func (c *Communicator) gatherArguments(
	ctx context.Context, call string, own childArguments, options CreateOptions,
) ([]childArguments, error) {
	copy(own.Call[:], call)
	own.Nonce = wire.Random()
	size := binary.Size(own)
	encoded := make([]byte, c.size*size)
	_, _ = binary.Encode(encoded[c.rank*size:], binary.LittleEndian, own)

	// The Or of blocks that are zero elsewhere gathers them. An AllGather might need a link to every host.
	gathering := AsRequest(c.Submit(ctx, allReduceBytes(encoded, reduce.Or), SubmitOptions{}))
	options.reportPlaced()
	if err := gathering.Wait(context.Background()); err != nil {
		return nil, attributeTo(call, err)
	}
	all := make([]childArguments, c.size)
	_, _ = binary.Decode(encoded, binary.LittleEndian, all)
	if other := slices.IndexFunc(all, func(a childArguments) bool { return a.Call != own.Call }); other >= 0 {
		return nil, c.mismatchError(call, other, "rank %d called %s, and rank %d did not", c.rank, call, other)
	}
	return all, nil
}

// attributeTo reports the error of gatherArguments' collective as that of the call which the user made.
func attributeTo(call string, err error) error {
	if peer, ok := errors.AsType[*failure.PeerError](err); ok {
		peer.Op, peer.Seq = call, 0
		return err
	}
	return fmt.Errorf("tutti: %s begins with an AllGather: %w", call, err)
}

// allReduceBytes returns an AllReduce in place, for the library's own use.
func allReduceBytes(data []byte, op reduce.Op) []operation.Op {
	view := memory.View{Data: unsafe.Pointer(unsafe.SliceData(data)), Length: len(data), Type: elem.Uint8}
	return []operation.Op{{Kind: operation.AllReduce, Dst: view, Src: view, Reduction: operation.Reduction(op)}}
}
