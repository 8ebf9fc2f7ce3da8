package communicator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Init joins the communicator of size ranks that id stands for, and returns when
// all have. ctx governs only Init. If any rank gives up, dies, or gives a rank
// that is taken or a different size, Init fails on all that have come.
func Init(ctx context.Context, id ID, size, rank int, options CreateOptions) (*Communicator, error) {
	values, err := options.load("Init", nil)
	if err != nil {
		return nil, err
	}
	at, members, err := meetingOf(id, values, rank)
	if err == nil && members > 0 {
		err = errors.New("an ID from GrowID is for Join")
	}
	if err = errors.Join(checkPlace(ctx, size, rank), err); err != nil {
		return nil, failure.Invalid("Init", err)
	}
	return birth{call: "Init", options: options, values: values, Slot: bootstrap.Slot{Rank: rank, Size: size}, meeting: at}.run(ctx)
}

// meeting returns the way to an ID's rendezvous, and the size of the communicator that it is to grow.
func meetingOf(id ID, values *settings.Values, rank int) (at meeting, members int, err error) {
	inv, addresses, err := OpenID(id)
	target := socket.Target{Secret: inv.secret(), Route: wire.Route{Token: inv.Token, Purpose: wire.Rendezvous}, From: rank, Retry: values.Retry()}
	return meeting{
		secret:   inv.secret(),
		loopback: !slices.ContainsFunc(addresses, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() }),
		dial: func(ctx context.Context) (net.Conn, error) {
			// The maker listened before the ID existed, so a refusal is final. It may be paused, though.
			ctx, cancel := context.WithTimeout(ctx, values.Silence+values.Suspicion())
			defer cancel()
			warning := time.AfterFunc(values.Suspicion(), func() {
				if values.Silence > values.Suspicion() {
					values.Log.Warn("tutti: the maker of the ID does not answer: it is paused or out of reach", "rank", rank, "addresses", addresses, "fails_after", values.Silence)
				}
			})
			defer warning.Stop()
			own, _ := socket.LocalAddresses(nil) // it only improves the order
			ordered := socket.Locality{Own: own}.Order(addresses, inv.Network == thisNetwork())
			conn, err := socket.Retry(ctx, func() (net.Conn, error) { return socket.Dial(ctx, ordered, target) })
			if socket.Refused(err) {
				err = fmt.Errorf("the ID has been used or has expired, or its maker has exited: %w", err)
			}
			return conn, err
		},
	}, int(inv.Members), err
}

func checkPlace(ctx context.Context, size, rank int) error {
	switch {
	case ctx == nil:
		return errNilContext
	case size < 1 || size > topo.MaxRanks:
		return fmt.Errorf("size %d is not from 1 to %d", size, topo.MaxRanks)
	case rank < 0 || rank >= size:
		return fmt.Errorf("rank %d is not from 0 to %d", rank, size-1)
	}
	return nil
}
