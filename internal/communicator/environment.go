package communicator

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// InitFromEnv is [Init] for a process that a launcher has started: "tutti run", srun, mpirun, torchrun or an
// indexed Job of Kubernetes. Where launchers are nested, the one that started this process counts.
// TUTTI_RANK and TUTTI_SIZE give its place without one, or in spite of one.
//
// If the launcher says that all ranks are on one host, nothing need be set, and only this user's processes can join.
// Otherwise the error says what to set. Rank 0 serves the first meeting, and the others keep trying
// to reach it until ctx ends. Ranks may call it again, one call at a time, for another communicator.
func InitFromEnv(ctx context.Context, options CreateOptions) (*Communicator, error) {
	const where = "InitFromEnv"
	values, err := options.load(where, nil)
	if err != nil {
		return nil, err
	}
	place, err := values.Place()
	if errors.Is(err, launcher.ErrUnclear) {
		return nil, fmt.Errorf("tutti: %s: %w: %w", where, failure.ErrInvalidUsage, err)
	}
	if err != nil {
		return nil, failure.Invalid(where, err)
	}
	if place.Rank >= 0 && place.Size >= 0 {
		if err := checkPlace(ctx, place.Size, place.Rank); err != nil {
			return nil, failure.Invalid(where, fmt.Errorf("from %s: %w", cmp.Or(place.Launcher, "TUTTI_RANK and TUTTI_SIZE"), err))
		}
	}
	at, err := venueFor(values, place)
	if err != nil {
		return nil, fmt.Errorf("tutti: %s: %w: %w", where, failure.ErrInvalidUsage, err)
	}
	defer at.close()
	if place.Rank == 0 {
		stop, err := at.serve(ctx)
		if err != nil {
			return nil, fmt.Errorf("tutti: %s: rank 0 cannot listen at %v: %w", where, at, cmp.Or(outOfDescriptors(err), err))
		}
		defer stop()
	}
	m, err := at.find(ctx)
	if err != nil {
		return nil, errorContext{rank: place.Rank, op: where, hostOf: func(int) string { return "" }}.local(err)
	}
	return birth{call: where, options: options, values: values, Slot: bootstrap.Slot{Rank: place.Rank, Size: place.Size}, meeting: m}.run(ctx)
}

// venueFor chooses where ranks meet, or says what to set.
func venueFor(values *settings.Values, place launcher.Place) (venue, error) {
	const ways = "TUTTI_RENDEZVOUS to rank 0's host:port, to file:///a/shared/directory or to etcd://host:port/prefix"
	guest := guest{values, place}
	host, _, _ := net.SplitHostPort(values.Rendezvous)
	switch {
	case place.Rank < 0:
		return nil, errors.New(`start the program with "tutti run -n N -- PROGRAM", srun, mpirun or torchrun, or set TUTTI_RANK, TUTTI_SIZE, TUTTI_RENDEZVOUS and TUTTI_SECRET`)
	case place.Size < 0:
		return nil, errors.New("set TUTTI_SIZE to the number of ranks, which in Kubernetes is the Job's completions")
	case place.Size == 1: // nobody else need find it
		guest.place.Job, guest.place.Unique = rand.Text(), true
	}
	switch {
	case values.Directory != nil:
		return newListedVenue(guest)
	case values.Rendezvous == "" && (place.OneHost || place.Size == 1):
		return localVenue{guest}, guest.checkNamed("on this host")
	case !values.Secret.IsSet() && launcher.IsLoopback(host):
		return localVenue{guest}, nil
	case values.Rendezvous == "" && place.Host == "":
		return nil, fmt.Errorf("the ranks may be on several hosts, and nothing names one: set %s, and but for a file set TUTTI_SECRET, both the same for all", ways)
	}
	return newFixedVenue(guest), values.EnsureSecret()
}
