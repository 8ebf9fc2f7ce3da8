package transfer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

// The limit is far longer than the tests' patience, so a wait that grew with it would fail this.
func TestCloseAndLinkDoNotWaitForTheSilenceLimit(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for long")
	}
	t.Parallel()
	long, tcp := tutti.WithSilenceLimit(10*time.Minute), path{Transport: "tcp"}
	closing, linking, peer := tcp.listen(t, 0, long), tcp.listen(t, 0, long), spawn(t, role{Path: tcp, Size: 8})
	ctx := bounded(t)
	must(t, closing.Link(ctx, peer.region.Peer())...)
	peer.stop()
	closed := make(chan error)
	go func() { closed <- closing.Close() }()
	err := linking.Link(ctx, peer.region.Peer())[0]
	if err == nil || ctx.Err() != nil {
		t.Errorf("Link returned %v", err)
	}
	err = <-closed
	if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
		t.Errorf("Close returned %v", err)
	}
}
