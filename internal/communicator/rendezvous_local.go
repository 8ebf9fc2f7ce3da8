package communicator

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// localVenue is a socket of this host's, at which rank 0 gives an ID to any process of its user's.
// Every user can list the names of sockets, so a name must not depend on the secret. Jobs that differ only
// in their secrets take the first free one of several names, and rank 0 says which secret it has.
type localVenue struct{ guest }

// localSlots is how many jobs with one name and different secrets can be starting on a host at once.
const localSlots = 16

// localOffer is what rank 0 writes to a process that connects.
type localOffer struct {
	Secret uint64 // a digest
	ID     ID
}

func (at localVenue) String() string { return "this host's socket @" + at.name(0) }

func (at localVenue) name(slot int) string {
	return fmt.Sprintf("tutti-job-%d-%x-%d", os.Geteuid(), hashOf(at.jobName(), strings.ToLower(at.Rendezvous)), slot)
}

func (at localVenue) digest() uint64 { return hashOf("local rendezvous", at.Secret.Reveal()) }

func (at localVenue) serve(ctx context.Context) (stop func(), err error) {
	id, server, err := invite(at.Values, 0, true)
	if err != nil {
		return nil, err
	}
	stopTelling, err := at.listen(ctx, func(conn net.Conn) {
		if !server.Decided() { // or it is a rank's next call
			_ = binary.Write(conn, binary.LittleEndian, localOffer{at.digest(), id})
		}
	})
	if err != nil {
		dismiss(ctx, server)
		return nil, err
	}
	return func() {
		stopTelling()
		dismiss(ctx, server)
	}, nil
}

// listen takes the first free name, unless one before it is held by a rank 0 with the same secret.
func (at localVenue) listen(ctx context.Context, tell func(net.Conn)) (stop func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, at.Suspicion())
	defer cancel()
	for slot := range localSlots {
		stop, err = socket.ServeUser(at.name(slot), tell)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return stop, err
		}
		if _, err := at.ask(ctx, slot); err == nil {
			return nil, errRival
		}
	}
	return nil, fmt.Errorf("%s %w", anotherJob, err)
}

// ask returns the ID that is offered under one of the names, if it is for this secret.
func (at localVenue) ask(ctx context.Context, slot int) (ID, error) {
	conn, err := socket.DialUser(ctx, at.name(slot))
	if err != nil {
		return ID{}, err
	}
	defer conn.Close()
	var offer localOffer
	err = socket.WithContext(ctx, conn, func() error { return binary.Read(conn, binary.LittleEndian, &offer) })
	if err == nil && offer.Secret != at.digest() {
		return ID{}, wire.ErrUnauthenticated
	}
	return offer.ID, err
}

// askAll tries every name. If it fails, it prefers any reason to that of a name at which nothing listens.
func (at localVenue) askAll(ctx context.Context) (ID, error) {
	var telling error
	for slot := range localSlots {
		id, err := at.ask(ctx, slot)
		if err == nil {
			return id, nil
		}
		if telling == nil || errors.Is(telling, syscall.ECONNREFUSED) {
			telling = err
		}
	}
	return ID{}, telling
}

func (at localVenue) find(ctx context.Context) (meeting, error) {
	id, err := await(ctx, at.guest, at, at.askAll)
	if err != nil {
		return meeting{}, err
	}
	m, _, err := meetingOf(id, at.Values, at.place.Rank)
	return m, err
}
