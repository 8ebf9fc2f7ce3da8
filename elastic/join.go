package elastic

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/ending"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// knockInterval is short, since a spare that is sent from one door must reach the next before that member closes too.
const knockInterval = 10 * time.Millisecond

// enter gets this process its first communicator.
func (g *Group) enter(ctx context.Context, launched, localSecret bool) (err error) {
	switch {
	case g.settings.Directory != nil:
		if g.listing, err = newListing(g.settings, localSecret, g.door.addresses); err != nil {
			return fmt.Errorf("%w: %w", tutti.ErrInvalidUsage, err)
		}
		return g.join(ctx)
	case launched:
		return g.foundWithRanks(ctx)
	case len(g.settings.Join) > 0:
		return g.join(ctx)
	}
	return g.foundAlone(ctx)
}

func (g *Group) foundAlone(ctx context.Context) error {
	id, err := tutti.NewID(g.options()...)
	if err != nil {
		return err
	}
	if g.comm, err = tutti.Init(ctx, id, 1, 0, g.options()...); err != nil {
		return err
	}
	g.becomeMember(ctx, initial, wire.Random(), 0)
	return nil
}

// foundWithRanks makes a group of a launcher's ranks. If they needed no secret for that, they make one for their doors.
func (g *Group) foundWithRanks(ctx context.Context) (err error) {
	if g.comm, err = tutti.InitFromEnv(ctx, g.options()...); err != nil {
		return err
	}
	if g.settings.EnsureSecret() != nil {
		text := []byte(rand.Text())
		if err := g.comm.Do(ctx, tutti.Broadcast(text, text, 0)); err != nil {
			return err
		}
		g.settings.Secret = secret.Of(string(text))
	}
	g.becomeMember(ctx, initial, wire.Random(), 0)
	return nil
}

func (g *Group) becomeMember(ctx context.Context, holds holding, group, generation uint64) {
	g.self = Member{Name: g.config.Name, Door: g.door.addresses[0], id: wire.Random()}
	g.holds, g.id, g.generation = holds, group, generation
	if g.listing != nil {
		g.listing.enrol(ctx, standing{group: group, generation: generation})
	}
}

// search is the progress of a process that looks for its group.
type search struct {
	*Group
	vacantLooks int           // in a row, in which the directory showed no member
	unanswered  time.Duration // since the last sign of a member
	lastTry     time.Time
}

// finalError ends a search.
type finalError struct{ error }

// join returns when this process has been admitted or, in a vacant directory, has founded the group.
func (g *Group) join(ctx context.Context) error {
	const warnAfter = 10 * time.Second // longer than a founding or a repair takes
	s := &search{Group: g, lastTry: time.Now()}
	warning := time.Now().Add(warnAfter)
	var obstacle error
	for {
		err := s.try(ctx)
		if g.comm != nil {
			return nil
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if isHopeless(err) {
			return err
		}
		if obstacle == nil || ctx.Err() == nil { // a try that was cut short says less
			obstacle = err
		}
		if time.Now().After(warning) && ctx.Err() == nil {
			warning = time.Now().Add(complaintInterval)
			g.settings.Log.Warn("tutti: still looking for the group", "error", obstacle)
		}
		pause := knockInterval
		if g.listing != nil {
			pause = lookInterval
		}
		if !socket.Sleep(ctx, pause) {
			return fmt.Errorf("%w before this process was admitted: %w", ctx.Err(), obstacle)
		}
	}
}

func isHopeless(err error) bool {
	return errors.Is(err, ErrJobOver) || errors.Is(err, tutti.ErrInvalidUsage) || errors.Is(err, tutti.ErrInvalidArgument) ||
		errors.As(err, new(wire.IncompatibleError))
}

// try makes one attempt, and returns what stood in its way.
func (s *search) try(ctx context.Context) error {
	if s.listing == nil {
		return s.knockWhileThereIsHope(ctx, slices.Concat(s.settings.Join, s.knownDoors), s.hasMetGroup())
	}
	seen, err := s.consult(ctx)
	if err != nil || len(seen.running) > 0 {
		s.vacantLooks, s.unanswered, s.lastTry = 0, 0, time.Now()
	}
	switch {
	case directory.Hopeless(err):
		return finalError{err}
	case err != nil && s.hasMetGroup():
		return errors.Join(s.knock(ctx, s.knownDoors), err)
	case err != nil:
		return err
	case len(seen.running) > 0:
		s.listing.withdraw()
		return s.knockAtListed(ctx, seen)
	case seen.over != nil:
		return seen.over
	case s.hasMetGroup(): // so it must not found another
		return s.knockWhileThereIsHope(ctx, s.knownDoors, !seen.hasDeadGroup)
	}
	// Looks are counted in place of time, which a pause of this process would add to.
	s.vacantLooks++
	if time.Duration(s.vacantLooks)*lookInterval <= vacancyWait {
		return errors.New("the rendezvous shows no member yet")
	}
	err = s.listing.stand(ctx, seen)
	if directory.Hopeless(err) {
		return finalError{err}
	}
	if err != nil {
		return err
	}
	if err := s.foundAlone(ctx); err != nil {
		return finalError{err}
	}
	return nil
}

// consult looks in the directory. A process that knows some doors does not wait long for it.
func (s *search) consult(ctx context.Context) (sighting, error) {
	if !s.hasMetGroup() {
		return s.listing.look(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, checkInterval)
	defer cancel()
	return s.listing.look(ctx)
}

func (g *Group) hasMetGroup() bool { return len(g.knownDoors) > 0 }

func (s *search) knockAtListed(ctx context.Context, seen sighting) error {
	err := s.knock(ctx, slices.Concat(seen.doors(), s.knownDoors))
	switch {
	case !errors.As(err, new(noAnswerError)) || isHopeless(err):
		return err
	case seen.over != nil: // the others went on without these, and finished
		return seen.over
	}
	return fmt.Errorf("%w: %w", unanswered(seen.running), err)
}

// knockWhileThereIsHope is knock for a process that has no record of a living member to go by.
func (s *search) knockWhileThereIsHope(ctx context.Context, doors []string, holderMayLive bool) error {
	err := s.knock(ctx, doors)
	unheard, ok := errors.AsType[noAnswerError](err)
	if !ok {
		return err
	}
	if s.settings.Job != "" && unheard.isLocalRefusal() && s.launcherSaysOver(ctx, unheard.addresses) {
		return ErrJobOver
	}
	s.unanswered += min(time.Since(s.lastTry), knockLimit(s.settings)) // a pause of this process counts for little
	s.lastTry = time.Now()
	limit, isBounded := unheard.patience(holderMayLive, s.settings)
	if isBounded && s.unanswered >= limit {
		return finalError{fmt.Errorf("no member answers, so the group has ended or is out of reach: %w", err)}
	}
	return err
}

func (s *search) launcherSaysOver(ctx context.Context, doors []netip.AddrPort) bool {
	ctx, cancel := context.WithTimeout(ctx, knockLimit(s.settings))
	defer cancel()
	return ending.IsAnnounced(ctx, doors, s.settings.Job)
}

// knock waits at one of the doors until this process is admitted, or sent away.
func (s *search) knock(ctx context.Context, doors []string) error {
	conn, err := dialDoor(ctx, doors, s.settings)
	if err != nil {
		return err
	}
	defer conn.Close()
	var t ticket
	err = socket.WithContext(ctx, conn, func() (err error) {
		if t, err = awaitTicket(conn, s.settings, &s.knownDoors); err != nil {
			return err
		}
		if s.comm, err = tutti.Join(ctx, t.ID, t.Size, t.Rank, s.options()...); err != nil {
			return err
		}
		_, _ = conn.Write(joined) // the member's Grow has succeeded either way
		return nil
	})
	s.unanswered, s.lastTry = 0, time.Now()
	if s.comm != nil {
		s.becomeMember(ctx, nothing, t.Group, t.Generation)
	}
	return err
}
