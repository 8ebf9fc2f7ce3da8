package elastic

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/secret"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// enter gets this process its first communicator.
func (g *Group) enter(ctx context.Context, launched bool) (err error) {
	var doors []string
	switch {
	case g.settings.Directory != nil:
		if g.listing, err = newListing(ctx, g.settings, g.door); err != nil {
			return fmt.Errorf("%w: %w", tutti.ErrInvalidUsage, err)
		}
		if doors, err = g.listing.search(ctx); err != nil {
			return err
		}
	case launched:
		g.becomeMember(initial)
		return g.found(ctx)
	default:
		doors = g.settings.Join
	}
	if len(doors) > 0 {
		return g.join(ctx, doors)
	}
	g.becomeMember(initial)
	id, err := tutti.NewID(g.options...)
	if err == nil {
		g.comm, err = tutti.Init(ctx, id, 1, 0, g.options...)
	}
	return err
}

// found makes a group of a launcher's ranks. If they needed no secret for that, they make one for their doors.
func (g *Group) found(ctx context.Context) (err error) {
	if g.comm, err = tutti.InitFromEnv(ctx, g.options...); err != nil || g.settings.EnsureSecret() == nil {
		return err
	}
	text := []byte(rand.Text())
	err = g.comm.Do(ctx, tutti.Broadcast(text, text, 0))
	g.settings.Secret = secret.Of(string(text))
	return err
}

// knownDoors adds those in the directory, if there is one and it answers.
func (g *Group) knownDoors(ctx context.Context, doors []string) []string {
	if g.listing == nil {
		return doors
	}
	ctx, cancel := context.WithTimeout(ctx, g.settings.Silence/3)
	defer cancel()
	entries, _ := g.listing.others(ctx)
	return append(doorsOf(entries), doors...)
}

func (g *Group) becomeMember(holds holding) {
	g.self, g.holds = Member{Name: g.config.Name, Door: g.door.addresses[0], id: wire.Random()}, holds
}

// join is the newcomer's side of admit.
func (g *Group) join(ctx context.Context, doors []string) error {
	for unanswered, last := time.Duration(0), time.Now(); ; {
		conn, err := knock(ctx, g.knownDoors(ctx, doors), g.settings)
		unanswered, last = unanswered+min(time.Since(last), g.settings.Silence), time.Now() // a pause of this process counts for little
		if err == nil {
			err = port.Within(ctx, conn, func() error {
				t, err := awaitTicket(conn, g.settings)
				if err == nil {
					g.comm, err = tutti.Join(ctx, t.ID, t.Size, t.Rank, g.options...)
				}
				if err == nil {
					_, _ = conn.Write(joined)
				}
				return err
			})
			_ = conn.Close()
			unanswered, last = 0, time.Now()
		}
		switch {
		case g.comm != nil:
			g.becomeMember(nothing)
			return nil
		case errors.Is(err, tutti.ErrInvalidUsage), errors.Is(err, tutti.ErrInvalidArgument), errors.As(err, new(wire.UnfitError)):
			return err
		case unanswered >= 3*g.settings.Silence:
			return fmt.Errorf("no member answers, so the group has ended or is out of reach: %w", err)
		case !port.Pause(ctx, 10*time.Millisecond):
			return fmt.Errorf("%w before this process was admitted: %w", ctx.Err(), err)
		}
	}
}

// admit grows the group by the newcomers that wait at its doors, as far as there is room.
func (g *Group) admit(ctx context.Context) (grew bool, err error) {
	size := g.comm.Size()
	guests := g.door.waiting(g.maxSize - size)
	total := []int{len(guests)}
	if err := g.comm.Do(ctx, tutti.AllReduce(total, total, tutti.Sum)); err != nil || total[0] == 0 {
		return false, err
	}
	g.stoppedAt = time.Now()
	counts := make([]int, size)
	counts[g.comm.Rank()] = len(guests)
	if err := fillIn(ctx, g.comm, counts); err != nil {
		return false, err
	}
	var id tutti.ID
	if g.comm.Rank() == 0 {
		if id, err = g.comm.GrowID(); err != nil {
			return false, err
		}
	}
	patience := []int64{int64(g.patience.at(time.Now()))} // rank 0's, since a recent newcomer has timed nothing
	if err := g.comm.Do(ctx, tutti.Broadcast(id[:], id[:], 0), tutti.Broadcast(patience, patience, 0)); err != nil {
		return false, err
	}

	// A newcomer that stops on its way in must not hold up the group for long, and one that dies not at all.
	ctx, giveUp := context.WithTimeout(ctx, time.Duration(patience[0]))
	defer giveUp()
	// Those that have the state stay a majority.
	t := ticket{ID: id, Size: min(size+total[0], 2*size, g.maxSize), Rank: size + sum(counts[:g.comm.Rank()])}
	for ; len(guests) > 0 && t.Rank < t.Size; guests, t.Rank = guests[1:], t.Rank+1 {
		g.door.invite(guests[0], t, giveUp)
	}
	began := time.Now()
	grown, err := g.comm.Grow(ctx, id, t.Size)
	g.patience.learn(began, time.Now())
	if err != nil {
		return false, err
	}
	g.moveTo(grown)
	return true, nil
}
