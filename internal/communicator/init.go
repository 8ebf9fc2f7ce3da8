package communicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// This file has the calls of a rank that has no parent communicator.

// NewID starts a rendezvous for Init in this process, and returns its ID.
func NewID(options CreateOptions) (bootstrap.ID, error) {
	values, err := options.load("NewID", nil)
	if err != nil {
		return bootstrap.ID{}, err
	}
	id, _, err := bootstrap.NewID(values, 0, false)
	if err != nil {
		return bootstrap.ID{}, fmt.Errorf("tutti: NewID: %w", err)
	}
	return id, nil
}

// Init makes a communicator of the ranks that come to an ID's rendezvous.
func Init(ctx context.Context, id bootstrap.ID, size, rank int, options CreateOptions) (*Communicator, error) {
	const call = "Init"
	values, err := options.load(call, nil)
	if err != nil {
		return nil, err
	}
	idErr := id.Check()
	if idErr == nil && id.Members() > 0 {
		idErr = errors.New("an ID from GrowID is for Join")
	}
	if err := errors.Join(checkRank(ctx, size, rank), idErr); err != nil {
		return nil, failure.Invalid(call, err)
	}
	if err := options.reportValidated(); err != nil {
		return nil, err
	}
	cr := creation{call: call, settings: values, slot: bootstrap.Slot{Rank: rank, Size: size}, rendezvous: id.Rendezvous(values, rank)}
	return cr.run(ctx)
}

// InitFromEnv is Init with the rank, the size and the rendezvous taken from the launcher and the settings.
func InitFromEnv(ctx context.Context, options CreateOptions) (*Communicator, error) {
	const call = "InitFromEnv"
	misused := func(err error) error { return fmt.Errorf("tutti: %s: %w: %w", call, failure.ErrInvalidUsage, err) }
	values, err := options.load(call, nil)
	if err != nil {
		return nil, err
	}
	place, err := values.Place()
	if errors.Is(err, launcher.ErrUnclear) {
		return nil, misused(err)
	}
	if err != nil {
		return nil, failure.Invalid(call, err)
	}
	if place.Rank >= 0 && place.Size >= 0 { // if not, ChooseBackend says what to set
		if err := checkRank(ctx, place.Size, place.Rank); err != nil {
			return nil, failure.Invalid(call, fmt.Errorf("from %s: %w", cmp.Or(place.Launcher, "TUTTI_RANK and TUTTI_SIZE"), err))
		}
	}
	backend, err := bootstrap.ChooseBackend(values, place)
	if err != nil {
		return nil, misused(err)
	}
	defer backend.Close()
	if place.Rank == 0 {
		stop, err := backend.Serve(ctx)
		if err != nil {
			return nil, fmt.Errorf("tutti: %s: rank 0 cannot listen at %v: %w", call, backend, cmp.Or(bootstrap.DescriptorShortage(err), err))
		}
		defer stop()
	}
	rendezvous, err := backend.Find(ctx)
	if err != nil {
		return nil, errorContext{rank: place.Rank, op: call}.local(err)
	}
	if err := options.reportValidated(); err != nil {
		return nil, err
	}
	cr := creation{call: call, settings: values, slot: bootstrap.Slot{Rank: place.Rank, Size: place.Size}, rendezvous: rendezvous}
	return cr.run(ctx)
}

// Join is a newcomer's side of Grow.
func Join(ctx context.Context, id bootstrap.ID, size, rank int, options CreateOptions) (*Communicator, error) {
	const call = "Join"
	values, err := options.load(call, nil)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(id.Check(), checkNewcomer(id.Members(), size, rank), checkRank(ctx, size, rank)); err != nil {
		return nil, failure.Invalid(call, err)
	}
	if err := options.reportValidated(); err != nil {
		return nil, err
	}
	cr := creation{
		call: call, settings: values, slot: bootstrap.Slot{Rank: rank, Size: size}, rendezvous: id.Rendezvous(values, rank),
		previous: topo.AllRanks(id.Members()),
	}
	return cr.run(ctx)
}

func checkNewcomer(members, size, rank int) error {
	switch {
	case members == 0:
		return errors.New("an ID from NewID is for Init")
	case size <= members:
		return fmt.Errorf("size %d is not above the present %d", size, members)
	case rank < members || rank >= size:
		return fmt.Errorf("a newcomer's rank is from %d to %d, not %d", members, size-1, rank)
	}
	return nil
}

func checkRank(ctx context.Context, size, rank int) error {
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
