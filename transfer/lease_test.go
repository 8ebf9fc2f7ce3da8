package transfer_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/transfer"
)

var fourBlocks = transfer.Layout{Layers: 2, Blocks: 4, BlockSize: 8}

func TestAGrantIsReachedByItsName(t *testing.T) {
	a, b := paths[0].pair(t)
	own, theirs := a.cache("kv", transfer.Private, 64, fourBlocks), b.cache("kv", transfer.Private, 64, fourBlocks)
	pull := func(name string, block int) error {
		blocks := transfer.Blocks{Dst: []int{0}, Src: []int{block}}
		return a.Do(bounded(t), transfer.PullBlocks(own.Region, theirs.Handle().Named(name), blocks))
	}
	grant, err := theirs.GrantNamed("request 1", transfer.ReadOnly, []int{2}, 0)
	must(t, err, pull("request 1", 2))
	if !bytes.Equal(own.bytes[:8], theirs.bytes[16:24]) || grant.Handle() != theirs.Handle().Named("request 1") {
		t.Error("the name stands for something else")
	}
	want(t, pull("request 1", 1), transfer.ErrOutOfBounds)
	want(t, pull("request 2", 2), transfer.ErrRevoked)
	for _, name := range []string{"request 1", ""} {
		_, err = theirs.GrantNamed(name, transfer.ReadOnly, []int{1}, 0)
		want(t, err, tutti.ErrInvalidArgument)
	}
	theirs.Named("request 1").Revoke()
	want(t, pull("request 1", 2), transfer.ErrRevoked)
	want(t, grant.Renew(time.Hour), transfer.ErrRevoked)
	if theirs.Named("request 1") != nil {
		t.Error("the region keeps a grant that has been revoked")
	}
}

func TestALeaseThatRunsOutEndsItsTransfersAndIsReported(t *testing.T) {
	onEachPath(t, func(t *testing.T, p path) {
		a, b := p.pair(t)
		own, theirs := a.region("own", transfer.Private, large), b.region("kv", transfer.Private, large)
		grant, err := theirs.GrantNamed("request", transfer.Writable, []int{0}, time.Hour)
		must(t, err)
		failed := make(chan error)
		go func() {
			for ctx := bounded(t); ; {
				if err := a.Do(ctx, transfer.Push(grant.Handle(), own.Region, own.all())); err != nil {
					failed <- err
					return
				}
			}
		}()
		b.awaitBytes(1 << 20)
		must(t, grant.Renew(time.Nanosecond))
		if e := b.await(transfer.Expired); e.Region != "kv" || e.Grant != "request" {
			t.Errorf("got %+v", e)
		}
		clear(theirs.bytes)
		want(t, <-failed, transfer.ErrRevoked)
		want(t, a.Do(bounded(t), transfer.Renew(grant.Handle())), transfer.ErrRevoked)
		if bytes.Count(theirs.bytes, []byte{0}) != large {
			t.Error("data landed after the event")
		}
	})
}

func TestAPeersRenewalStartsTheLeaseOver(t *testing.T) {
	const lease = 300 * time.Millisecond
	a, b := paths[0].pair(t)
	grant, err := b.region("kv", transfer.Private, 8).GrantNamed("request", transfer.ReadOnly, []int{0}, lease)
	must(t, err)
	// However slow the machine is, the grant must last for a lease from the start of the last renewal that succeeded.
	var renewed time.Time
	for began := time.Now(); time.Since(began) < 2*lease; time.Sleep(lease / 30) {
		if now := time.Now(); a.Do(bounded(t), transfer.Renew(grant.Handle())) == nil {
			renewed = now
		}
	}
	b.await(transfer.Expired)
	if left := lease - time.Since(renewed); left > 0 {
		t.Errorf("the grant expired %v early", left)
	}
}
