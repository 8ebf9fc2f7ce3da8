package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

func TestLinkGivesAResultForEachAndSkipsTheLinked(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		c, absent, outsider := p.listen(t, 1), p.listen(t, 1), p.listen(t, 1, tutti.WithSecret("another"))
		must(t, absent.Close())
		errs := a.Link(bounded(t), b.Address(), absent.Address(), c.Address(), outsider.Address(), c.Address())
		must(t, errs[0], errs[2], errs[4])
		if errs[1] == nil || errs[3] == nil {
			t.Fatal(errs)
		}
		must(t, b.Link(bounded(t), a.Address())...)
		if stats := a.Stats().Link; stats.Successes != 2 || stats.Failures != 2 || len(a.Peers()) != 2 {
			t.Errorf("got %+v and %+v", stats, a.Peers())
		}
	})
}

func TestAgentsThatLinkToEachOtherAtOnceGetOneLink(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.listen(t, 0), p.listen(t, 1)
		const rounds = 20
		for round := range rounds {
			var errs [2][]error
			var both sync.WaitGroup
			both.Go(func() { errs[0] = a.Link(bounded(t), b.Address()) })
			errs[1] = b.Link(bounded(t), a.Address())
			both.Wait()
			must(t, slices.Concat(errs[:]...)...)
			if round%2 == 0 {
				both.Go(func() { errs[0] = a.Unlink(bounded(t), b.Address()) })
			}
			errs[1] = b.Unlink(bounded(t), a.Address())
			both.Wait()
			must(t, slices.Concat(errs[:]...)...)
			a.await(transfer.Unlinked)
		}
		for _, end := range []agent{a, b} {
			if s := end.Stats(); s.Link.Successes != rounds || s.Unlink.Successes != rounds || s.Link.Failures+s.Unlink.Failures > 0 {
				t.Errorf("got %+v", s)
			}
		}
	})
}

func TestUnlinkLetsTransfersFinishUnlessItIsForced(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		src, dst := a.region("src", transfer.ReadOnly, large), b.region("dst", transfer.Writable, large)
		push := transfer.Push(dst.Handle(), src.Region, src.all())
		r := a.Start(bounded(t), push)
		must(t, a.Unlink(bounded(t), b.Address())...)
		must(t, r.Wait(bounded(t)), b.await(transfer.Unlinked).Err)
		if !bytes.Equal(dst.bytes, src.bytes) {
			t.Error("wrong bytes")
		}
		want(t, a.Do(bounded(t), push), transfer.ErrNotLinked)

		must(t, b.Link(bounded(t), a.Address())...)
		r = a.Start(bounded(t), transfer.Push(dst.Handle(), src.Region, slices.Repeat([]transfer.Range{src.all()}, 100_000)...))
		b.awaitBytes(1 << 20)
		b.ForceUnlink(a.Address())
		err := r.Wait(bounded(t))
		want(t, err, transfer.ErrNotLinked, transfer.ErrUnconfirmed)
		if errors.Is(err, transfer.ErrStale) {
			t.Errorf("got %v of a peer that lives", err)
		}
		must(t, a.Link(bounded(t), b.Address())...)
		must(t, a.Do(bounded(t), push)) // a handle outlasts a link
		if s := a.Stats(); s.Link.Successes != 3 || s.Unlink.Successes != 1 || s.Unlink.Failures != 1 {
			t.Errorf("got %+v", s)
		}
	})
}

func TestAnAgentWithoutTheSecretCanReadAndWriteNothing(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		owner, outsider := p.listen(t, 0), p.listen(t, 1, tutti.WithSecret("a guess"))
		guarded, own := owner.region("r", transfer.Writable, 1<<20), outsider.region("r", transfer.Writable, 1<<20)
		before := slices.Concat(guarded.bytes, own.bytes)
		if outsider.Link(bounded(t), owner.Address())[0] == nil || owner.Link(bounded(t), outsider.Address())[0] == nil {
			t.Fatal("they linked")
		}
		_, err := outsider.Lookup(bounded(t), owner.Address(), "r")
		want(t, err, transfer.ErrNotLinked)
		want(t, outsider.Do(bounded(t), transfer.Push(guarded.Handle(), own.Region, own.all())), transfer.ErrNotLinked)
		want(t, outsider.Do(bounded(t), transfer.Pull(own.Region, guarded.Handle(), own.all())), transfer.ErrNotLinked)
		if !bytes.Equal(before, slices.Concat(guarded.bytes, own.bytes)) || owner.Peers() != nil {
			t.Error("it got in")
		}
	})
}

func TestAgentsWithNoTransportInCommonAreToldSo(t *testing.T) {
	a := paths[0].listen(t, 0, tutti.WithTransports("shm"))
	b := paths[0].listen(t, 1, tutti.WithTransports("shm,tcp"), tutti.WithHostID("another"))
	want(t, a.Link(bounded(t), b.Address())[0], tutti.ErrInvalidUsage)
}

func TestCloseEndsEverythingAndLeavesNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		src, dst := a.region("src", transfer.ReadOnly, large), b.region("dst", transfer.Writable, large)
		endless := slices.Repeat([]transfer.Range{src.all()}, 100_000)
		push := a.Start(bounded(t), transfer.Push(dst.Handle(), src.Region, endless...))
		pull := b.Start(bounded(t), transfer.Pull(dst.Region, src.Handle(), endless...))
		b.awaitBytes(4 << 20)
		polled, cancel := context.WithCancel(t.Context())
		cancel()
		want(t, push.Wait(polled), context.Canceled)
		must(t, a.Close(), a.Close(), b.await(transfer.Unlinked).Err)
		want(t, push.Wait(bounded(t)), transfer.ErrClosed)
		want(t, pull.Wait(bounded(t)), transfer.ErrRevoked)
		want(t, b.Do(bounded(t), transfer.Pull(dst.Region, src.Handle())), transfer.ErrStale)
		want(t, a.Do(bounded(t), transfer.Push(dst.Handle(), src.Region)), transfer.ErrClosed)
		want(t, a.Link(bounded(t), b.Address())[0], transfer.ErrClosed)
		a.await(transfer.Unlinked)
		_, err := a.NextEvent(bounded(t))
		want(t, err, transfer.ErrClosed)
	})
}
