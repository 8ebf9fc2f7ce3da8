package elastic

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// doorTimeout is how long either end of a join request waits for the other's next message.
// The newcomer then only tries again.
func doorTimeout(values *settings.Values) time.Duration { return 2 * values.Suspicion() }

// noAnswerError says that no member was reached at any door.
type noAnswerError struct {
	error
	addresses []netip.AddrPort
}

func (e noAnswerError) Unwrap() error { return e.error }

// isLocalRefusal reports whether all doors are on this host and all have refused. No firewall between hosts can forge that.
func (e noAnswerError) isLocalRefusal() bool {
	if !socket.Refused(e.error) {
		return false
	}
	own, _ := socket.LocalAddresses(nil) // loopback needs no list
	isRemote := func(a netip.AddrPort) bool { return !a.Addr().IsLoopback() && !slices.Contains(own, a.Addr()) }
	return !slices.ContainsFunc(e.addresses, isRemote)
}

// isRefusal reports whether every door has answered that no member is there, or no door's name has resolved.
func (e noAnswerError) isRefusal() bool { return len(e.addresses) == 0 || socket.Refused(e.error) }

// giveUpAfter returns how long to go on sending requests to doors that fail in this way.
func (e noAnswerError) giveUpAfter(holderMayLive bool, values *settings.Values) (limit time.Duration, isBounded bool) {
	startup := 3 * values.Suspicion() // a member that was started at the same time has opened its door by then
	switch {
	case e.isLocalRefusal():
		return startup, true
	case e.isRefusal() && holderMayLive: // a firewall may refuse in the members' place, during an outage
		return max(startup, values.Silence), true
	case e.isRefusal(): // the same, but more likely the addresses are wrong or out of date
		return min(max(startup, values.Silence), 3*startup), true
	case holderMayLive: // it may be paused, for any time
		return 0, false
	}
	return values.Silence + 2*startup, true // the members may be paused, and then short of cores
}

// dialDoor reaches the first of some doors that answers.
func dialDoor(ctx context.Context, doors []string, values *settings.Values) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, doorTimeout(values))
	defer cancel()
	var addresses []netip.AddrPort
	var unresolved error
	for _, door := range doors {
		resolved, err := socket.Resolve(ctx, door)
		addresses = append(addresses, resolved...)
		unresolved = errors.Join(unresolved, err)
	}
	if len(addresses) == 0 {
		return nil, noAnswerError{error: errors.Join(errors.New("no door has an address"), unresolved)}
	}
	slices.SortFunc(addresses, netip.AddrPort.Compare)
	addresses = slices.Compact(addresses)
	// The order is random, so that dead members do not always come first.
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	conn, err := socket.Dial(ctx, addresses, socket.Target{Secret: values.Key(), Route: doorRoute})
	if err != nil {
		return nil, noAnswerError{err, addresses}
	}
	return conn, nil
}

// awaitAssignment sends a join request, and returns the reply that assigns this process a rank. Meanwhile it keeps
// the list of the members' doors up to date.
func awaitAssignment(conn net.Conn, values *settings.Values, doors *[]string) (joinReply, error) {
	if err := wire.Write(conn, &joinRequest{values.Reproducible, values.Job}); err != nil {
		return joinReply{}, err
	}
	for {
		var reply joinReply
		_ = conn.SetReadDeadline(time.Now().Add(max(doorTimeout(values), time.Second))) // the member's limit may be longer
		if err := wire.Read(conn, &reply); err != nil {
			return reply, fmt.Errorf("the member at %v has left or fallen silent: %w", conn.RemoteAddr(), err)
		}
		if len(reply.Doors) > 0 {
			*doors = reply.Doors
		}
		switch {
		case reply.Refusal != "":
			return reply, fmt.Errorf("%w: %s", tutti.ErrInvalidUsage, reply.Refusal)
		case reply.JobIsOver:
			return reply, ErrJobOver
		case reply.Size > 0:
			return reply, nil
		}
	}
}
