package tutti

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Init joins the communicator of size ranks that id stands for, and returns when
// all have. ctx governs only Init. If any rank gives up, dies, or gives a rank
// that is taken or a different size, Init fails on all that have come.
func Init(ctx context.Context, id ID, size, rank int, opts ...Option) (*Comm, error) {
	values, err := load("Init", nil, opts)
	if err != nil {
		return nil, err
	}
	at, members, err := id.meeting(values, rank)
	if err == nil && members > 0 {
		err = errors.New("an ID from GrowID is for Join")
	}
	if err = errors.Join(checkPlace(ctx, size, rank), err); err != nil {
		return nil, invalid("Init", err)
	}
	return birth{call: "Init", values: values, size: size, rank: rank, meeting: at}.run(ctx)
}

// meeting returns the way to an ID's rendezvous, and the size of the communicator that it is to grow.
func (id ID) meeting(values *settings.Values, rank int) (at meeting, members int, err error) {
	inv, addresses, err := id.open()
	target := port.Target{Secret: inv.Secret, Route: wire.Route{Token: inv.Token, Purpose: wire.Rendezvous}, From: rank}
	return meeting{
		secret:   inv.Secret,
		loopback: !slices.ContainsFunc(addresses, func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() }),
		dial: func(ctx context.Context) (net.Conn, error) {
			// The maker listened before the ID existed, so there is no point in waiting long.
			ctx, cancel := context.WithTimeout(ctx, 2*values.Silence)
			defer cancel()
			own, _ := port.LocalAddresses(nil) // it only improves the order
			ordered := port.Vantage{Own: own}.Order(addresses, inv.Network == thisNetwork())
			conn, err := port.Persist(ctx, func() (net.Conn, error) { return port.Dial(ctx, ordered, target) })
			if port.Gone(err) {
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
	case size < 1 || size > algo.MaxRanks:
		return fmt.Errorf("size %d is not from 1 to %d", size, algo.MaxRanks)
	case rank < 0 || rank >= size:
		return fmt.Errorf("rank %d is not from 0 to %d", rank, size-1)
	}
	return nil
}

// InitFromEnv is [Init] for a process that "tutti run" started, or that has
// TUTTI_RANK, TUTTI_SIZE, TUTTI_RENDEZVOUS and TUTTI_SECRET set some other way.
// Rank 0 serves the first meeting, and the others keep trying to reach it until
// ctx ends. Ranks may call it again, one call at a time, for another communicator.
func InitFromEnv(ctx context.Context, opts ...Option) (*Comm, error) {
	values, err := load("InitFromEnv", nil, opts)
	if err != nil {
		return nil, err
	}
	var unset []string
	for s, missing := range map[*settings.Setting]bool{
		settings.Rank: values.Rank < 0, settings.Size: values.Size < 0,
		settings.Rendezvous: values.Rendezvous == "", settings.Secret: values.Secret == "",
	} {
		if missing {
			unset = append(unset, s.Variable)
		}
	}
	if slices.Sort(unset); unset != nil {
		return nil, fmt.Errorf(`tutti: InitFromEnv: %w: start the program with "tutti run -n N -- PROGRAM", or set %v`, ErrInvalidUsage, unset)
	}
	if err := checkPlace(ctx, values.Size, values.Rank); err != nil {
		return nil, invalid("InitFromEnv", fmt.Errorf("with TUTTI_RANK=%d and TUTTI_SIZE=%d: %w", values.Rank, values.Size, err))
	}

	at := newFixedRendezvous(values)
	if values.Rank == 0 {
		stop, err := at.serve(ctx)
		if err != nil {
			return nil, fmt.Errorf("tutti: InitFromEnv: rank 0 cannot listen at TUTTI_RENDEZVOUS; is it given twice, or is another job there? %w", err)
		}
		defer stop()
	}
	return birth{
		call: "InitFromEnv", values: values, size: values.Size, rank: values.Rank,
		meeting: meeting{secret: at.target.Secret, loopback: at.literal.IsLoopback(), dial: at.dial},
	}.run(ctx)
}
