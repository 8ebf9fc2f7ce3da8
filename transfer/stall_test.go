package transfer_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/transfer"
)

// If ended transfers kept their turns, a progress thread would get through a few of them for each heartbeat.
// That takes many times this test's patience, so the test needs no clock of its own.
func TestALinkIsFreeOnceItsQueuedTransfersHaveEnded(t *testing.T) {
	const size = 1 << 20
	queued := 10_000
	if testing.Short() {
		queued = 1000
	}
	// Each of these takes milliseconds, so all but the first few are still queued when the end comes.
	long := slices.Repeat([]transfer.Range{{Size: size}}, 100)
	onEachPath(t, func(t *testing.T, p path) {
		for _, how := range []string{"cancelled pushes", "revoked pushes", "cancelled pulls", "revoked pulls"} {
			t.Run(how, func(t *testing.T) {
				a, peer := p.listen(t, 0), spawn(t, role{Path: p, Size: size})
				own, small := a.region("own", transfer.Private, size), a.region("small", transfer.Private, 64)
				must(t, a.Link(bounded(t), peer.region.Peer())...)
				op := transfer.Push(peer.region, own.Region, long...)
				if strings.HasSuffix(how, "pulls") {
					op = transfer.Pull(own.Region, peer.region, long...)
				}
				ctx, cancel := context.WithCancel(bounded(t))
				defer cancel()
				requests := make([]*transfer.Request, queued)
				for i := range requests {
					requests[i] = a.Start(ctx, op)
				}
				_, err := a.Lookup(ctx, peer.region.Peer(), "own") // by which time the peer has seen them all open
				must(t, err)
				kind := transfer.ErrRevoked
				if strings.HasPrefix(how, "cancelled") {
					kind = context.Canceled
					cancel()
				} else {
					own.Revoke()
				}
				waiting, finished := bounded(t), 0
				for _, r := range requests {
					if err := r.Wait(waiting); err != nil {
						want(t, err, kind)
					} else {
						finished++
					}
				}
				stats := a.Stats()
				moved := int(stats.BytesSent + stats.BytesReceived)
				if finished > queued/2 || moved < finished*len(long)*size {
					t.Fatalf("%d of %d transfers succeeded, and %d bytes moved", finished, queued, moved)
				}
				must(t, a.Do(waiting, transfer.Push(peer.region, small.Region, small.all())))
				must(t, a.Do(waiting, transfer.Pull(small.Region, peer.region, small.all())))
			})
		}
	})
}
