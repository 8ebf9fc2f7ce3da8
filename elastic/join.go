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

// retryInterval is the pause between join requests, and between the polls of a group that waits. It is short, since a
// spare that is sent from one door must reach the next before that member closes too.
const retryInterval = 10 * time.Millisecond

// foundOrJoin gets this process its first communicator, in the way that Open describes.
func (g *Group) foundOrJoin(ctx context.Context, launched, localSecret bool) (err error) {
	switch {
	case g.settings.Directory != nil:
		if g.registration, err = newRegistration(g.settings, localSecret, g.door.addresses); err != nil {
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
	g.becomeMember(ctx, initialState, wire.Random(), 0)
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
	g.becomeMember(ctx, initialState, wire.Random(), 0)
	return nil
}

// becomeMember gives this process an identity in the group whose communicator it has just got, and registers it.
func (g *Group) becomeMember(ctx context.Context, holds stateKind, group, generation uint64) {
	g.self = Member{Name: g.config.Name, Door: g.door.addresses[0], id: wire.Random()}
	g.holds = holds
	g.id, g.generation = group, generation
	if g.registration != nil {
		g.registration.register(ctx, membership{group: group, generation: generation})
	}
}

// search is the progress of a process that looks for its group.
type search struct {
	*Group
	vacantScans int           // how many scans in a row have shown no member
	unanswered  time.Duration // how long requests have gone unanswered since the last sign of a member
	lastTry     time.Time     // when unanswered was last brought up to date
}

func (s *search) resetUnanswered() {
	s.unanswered = 0
	s.lastTry = time.Now()
}

// finalError wraps an error that ends a search.
type finalError struct{ error }

// join returns when this process has been admitted or, in a vacant directory, has founded the group.
func (g *Group) join(ctx context.Context) error {
	const warnAfter = 10 * time.Second // longer than a founding or a repair takes
	s := &search{Group: g, lastTry: time.Now()}
	warning := time.Now().Add(warnAfter)
	var lastErr error
	for {
		err := s.try(ctx)
		if g.comm != nil {
			return nil
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if isPermanent(err) {
			return err
		}
		if lastErr == nil || ctx.Err() == nil { // a try that was cut short says less
			lastErr = err
		}
		if time.Now().After(warning) && ctx.Err() == nil {
			warning = time.Now().Add(warningInterval)
			g.settings.Log.Warn("tutti: still looking for the group", "error", lastErr)
		}
		pause := retryInterval
		if g.registration != nil {
			pause = scanInterval
		}
		if !socket.Sleep(ctx, pause) {
			return fmt.Errorf("%w before this process was admitted: %w", ctx.Err(), lastErr)
		}
	}
}

// isPermanent reports whether another try would meet the same error.
func isPermanent(err error) bool {
	return errors.Is(err, ErrJobOver) || errors.Is(err, tutti.ErrInvalidUsage) || errors.Is(err, tutti.ErrInvalidArgument) ||
		errors.As(err, new(wire.IncompatibleError))
}

// try makes one attempt, and returns what stood in its way.
func (s *search) try(ctx context.Context) error {
	if s.registration == nil {
		return s.requestOrGiveUp(ctx, slices.Concat(s.settings.Join, s.knownDoors), s.knowsGroup())
	}
	seen, err := s.scanDirectory(ctx)
	if err != nil || len(seen.running) > 0 {
		s.vacantScans = 0
		s.resetUnanswered()
	}
	switch {
	case directory.IsPermanent(err):
		return finalError{err}
	case err != nil && s.knowsGroup():
		return errors.Join(s.requestJoin(ctx, s.knownDoors), err)
	case err != nil:
		return err
	case len(seen.running) > 0:
		s.registration.deregister()
		return s.requestAtRegistered(ctx, seen)
	case seen.over != nil:
		return seen.over
	case s.knowsGroup(): // so it must not found another
		return s.requestOrGiveUp(ctx, s.knownDoors, !seen.hasDeadGroup)
	}
	// Scans are counted in place of time, which a pause of this process would add to.
	s.vacantScans++
	if time.Duration(s.vacantScans)*scanInterval <= vacancyWait {
		return errors.New("the rendezvous shows no member yet")
	}
	err = s.registration.electFounder(ctx, seen)
	if directory.IsPermanent(err) {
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

// scanDirectory reads the directory. A process that knows some doors can do without it, and so does not wait long.
func (s *search) scanDirectory(ctx context.Context) (directoryView, error) {
	if !s.knowsGroup() {
		return s.registration.scan(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, refreshInterval)
	defer cancel()
	return s.registration.scan(ctx)
}

// knowsGroup reports whether this process has been a member, or on a member's wait list.
func (g *Group) knowsGroup() bool { return len(g.knownDoors) > 0 }

// requestAtRegistered sends a join request to the members that the directory shows.
func (s *search) requestAtRegistered(ctx context.Context, seen directoryView) error {
	err := s.requestJoin(ctx, slices.Concat(seen.doors(), s.knownDoors))
	switch {
	case !errors.As(err, new(noAnswerError)) || isPermanent(err):
		return err
	case seen.over != nil: // the others went on without these, and finished
		return seen.over
	}
	return fmt.Errorf("%w: %w", unanswered(seen.running), err)
}

// requestOrGiveUp is requestJoin for a process that has no record of a living member to go by. It ends the search
// once the doors have failed for long enough.
// holderMayLive says that a member with the state is known, and may only be paused.
func (s *search) requestOrGiveUp(ctx context.Context, doors []string, holderMayLive bool) error {
	err := s.requestJoin(ctx, doors)
	noAnswer, ok := errors.AsType[noAnswerError](err)
	if !ok {
		return err
	}
	if s.settings.Job != "" && noAnswer.isLocalRefusal() && s.launcherSaysOver(ctx, noAnswer.addresses) {
		return ErrJobOver
	}
	s.unanswered += min(time.Since(s.lastTry), doorTimeout(s.settings)) // a pause of this process counts for little
	s.lastTry = time.Now()
	limit, isBounded := noAnswer.giveUpAfter(holderMayLive, s.settings)
	if isBounded && s.unanswered >= limit {
		return finalError{fmt.Errorf("no member answers, so the group has ended or is out of reach: %w", err)}
	}
	return err
}

func (s *search) launcherSaysOver(ctx context.Context, doors []netip.AddrPort) bool {
	ctx, cancel := context.WithTimeout(ctx, doorTimeout(s.settings))
	defer cancel()
	return ending.IsAnnounced(ctx, doors, s.settings.Job)
}

// requestJoin sends a join request to one of the doors, and waits until this process has joined or is sent away.
func (s *search) requestJoin(ctx context.Context, doors []string) error {
	conn, err := dialDoor(ctx, doors, s.settings)
	if err != nil {
		return err
	}
	defer conn.Close()
	var assignment joinReply
	err = socket.WithContext(ctx, conn, func() (err error) {
		assignment, err = awaitAssignment(conn, s.settings, &s.knownDoors)
		if err != nil {
			return err
		}
		s.comm, err = tutti.Join(ctx, assignment.ID, assignment.Size, assignment.Rank, s.options()...)
		if err != nil {
			return err
		}
		_, _ = conn.Write(joinedAck) // the member's Grow has succeeded either way
		return nil
	})
	s.resetUnanswered()
	if s.comm != nil {
		s.becomeMember(ctx, noState, assignment.Group, assignment.Generation)
	}
	return err
}
