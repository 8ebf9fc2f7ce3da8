package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

// gate is a condition whose result is sent to it.
type gate chan error

func (g gate) Wait(ctx context.Context) error {
	select {
	case err := <-g:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestATransferBeginsOnlyWhenItsConditionsHold(t *testing.T) {
	a, b := paths[0].listen(t, 0), paths[0].listen(t, 1)
	own, theirs := a.region("own", transfer.Private, 100), b.region("kv", transfer.Writable, 100)
	first, second := make(gate), make(gate)
	push := a.Start(bounded(t), transfer.Push(theirs.Handle(), own.Region, own.all()).After(first).After(second))
	note := a.Start(bounded(t), transfer.Note(b.Address(), []byte("pushed")).After(push))
	first <- nil
	must(t, a.Link(bounded(t), b.Address())...)
	fill(own.bytes)
	if ended, err := note.Poll(); ended || err != nil {
		t.Fatalf("the note has ended early, with %v", err)
	}
	second <- nil
	if e := b.await(transfer.Notified); string(e.Note) != "pushed" || e.Region != "" || !bytes.Equal(theirs.bytes, own.bytes) {
		t.Errorf("got %+v, or old bytes", e)
	}
	<-note.Done()
	if ended, err := note.Poll(); !ended || err != nil {
		t.Errorf("got %v and %v", ended, err)
	}
}

func TestATransferThatWaitsCanBeEndedAndThenMovesNothing(t *testing.T) {
	broken := errors.New("broken")
	for _, c := range []struct {
		end  func(agent, region, gate, *transfer.Request)
		want error
	}{
		{func(_ agent, _ region, g gate, _ *transfer.Request) { g <- broken }, broken},
		{func(_ agent, _ region, _ gate, r *transfer.Request) { _ = r.Cancel() }, context.Canceled},
		{func(_ agent, own region, _ gate, _ *transfer.Request) { own.Revoke() }, transfer.ErrRevoked},
		{func(_ agent, own region, g gate, _ *transfer.Request) { own.Revoke(); close(g) }, transfer.ErrRevoked},
		{func(a agent, _ region, _ gate, _ *transfer.Request) { _ = a.Close() }, transfer.ErrClosed},
	} {
		a, b := paths[0].pair(t)
		own, g := a.region("own", transfer.Private, 100), make(gate)
		before := bytes.Clone(own.bytes)
		r := a.Start(bounded(t), transfer.Pull(own.Region, b.region("kv", transfer.ReadOnly, 100).Handle(), own.all()).After(g))
		c.end(a, own, g, r)
		<-r.Done()
		_, err := r.Poll()
		if want(t, err, c.want); !bytes.Equal(own.bytes, before) {
			t.Errorf("a pull that ended with %v wrote something", err)
		}
	}
}

func TestANoteNeedsALinkButNoRegion(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		must(t, a.Do(bounded(t), transfer.Note(b.Address(), []byte("hello"))))
		if notes := b.notes(); !slices.Equal(notes, []string{"hello"}) {
			t.Errorf("got %q", notes)
		}
		want(t, a.Do(bounded(t), transfer.Note(b.Address(), make([]byte, transfer.MaxNote+1))), tutti.ErrInvalidArgument)
		want(t, a.Do(bounded(t), transfer.Note(b.Address(), nil).After(nil)), tutti.ErrInvalidArgument)
		must(t, a.Unlink(bounded(t), b.Address())...)
		want(t, a.Do(bounded(t), transfer.Note(b.Address(), nil)), transfer.ErrNotLinked)
	})
}
