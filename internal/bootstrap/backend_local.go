package bootstrap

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

// localBackend is an abstract Unix socket, at which rank 0 gives an ID to any process of the same user.
// Every user can list the names of sockets, so a name must not depend on the secret. Jobs that differ only
// in their secrets take the first free one of several names, and rank 0 says which secret it has.
type localBackend struct{ client }

// localNames is how many jobs with one name and different secrets can be starting on a host at once.
const localNames = 16

// localGreeting is what rank 0 writes to a process that connects.
type localGreeting struct {
	Secret uint64 // a digest of the job's secret
	ID     ID
}

func (b localBackend) String() string { return "this host's socket @" + b.name(0) }

func (b localBackend) name(index int) string {
	return fmt.Sprintf("tutti-job-%d-%x-%d", os.Geteuid(), hashOf(b.jobName(), strings.ToLower(b.Rendezvous)), index)
}

func (b localBackend) digest() uint64 { return hashOf("local rendezvous", b.Secret.Reveal()) }

func (b localBackend) Serve(ctx context.Context) (stop func(), err error) {
	id, server, err := NewID(b.Values, 0, true)
	if err != nil {
		return nil, err
	}
	stopGreeting, err := b.listen(ctx, func(conn net.Conn) {
		if !server.Decided() { // once it has, the caller is a rank in its next InitFromEnv, which needs the next ID
			_ = binary.Write(conn, binary.LittleEndian, localGreeting{b.digest(), id})
		}
	})
	if err != nil {
		stopServer(ctx, server)
		return nil, err
	}
	return func() {
		stopGreeting()
		stopServer(ctx, server)
	}, nil
}

// listen takes the first free name, unless one before it is held by a rank 0 with the same secret.
func (b localBackend) listen(ctx context.Context, greet func(net.Conn)) (stop func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, b.Suspicion())
	defer cancel()
	for index := range localNames {
		stop, err = socket.ServeUser(b.name(index), greet)
		if !errors.Is(err, syscall.EADDRINUSE) {
			return stop, err
		}
		if _, err := b.ask(ctx, index); err == nil {
			return nil, errDuplicateServer
		}
	}
	return nil, fmt.Errorf("%s %w", anotherJob, err)
}

// ask returns the ID that is offered under one of the names, if it is for this secret.
func (b localBackend) ask(ctx context.Context, index int) (ID, error) {
	conn, err := socket.DialUser(ctx, b.name(index))
	if err != nil {
		return ID{}, err
	}
	defer conn.Close()
	var greeting localGreeting
	err = socket.WithContext(ctx, conn, func() error { return binary.Read(conn, binary.LittleEndian, &greeting) })
	if err == nil && greeting.Secret != b.digest() {
		return ID{}, wire.ErrUnauthenticated
	}
	return greeting.ID, err
}

// askAll tries every name. If it fails, it prefers any reason to that of a name at which nothing listens.
func (b localBackend) askAll(ctx context.Context) (ID, error) {
	var reason error
	for index := range localNames {
		id, err := b.ask(ctx, index)
		if err == nil {
			return id, nil
		}
		if reason == nil || errors.Is(reason, syscall.ECONNREFUSED) {
			reason = err
		}
	}
	return ID{}, reason
}

func (b localBackend) Find(ctx context.Context) (Rendezvous, error) {
	id, err := retry(ctx, b.client, b, b.askAll)
	if err != nil {
		return Rendezvous{}, err
	}
	return id.Rendezvous(b.Values, b.place.Rank), id.Check()
}
