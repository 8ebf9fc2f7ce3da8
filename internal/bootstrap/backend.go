package bootstrap

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Backend is a way for ranks that have no ID to find the rendezvous, which rank 0 serves.
type Backend interface {
	// String says where the rendezvous is, for errors and warnings.
	String() string
	// Serve starts the rendezvous, on rank 0. stop returns when the rendezvous is over, and ends it if it has not decided.
	Serve(context.Context) (stop func(), err error)
	// Find returns the way to the rendezvous. Either Find or the Dial that it returns waits for rank 0 to start.
	Find(context.Context) (Rendezvous, error)
	Close()
}

// ChooseBackend returns the back end that the settings and the launcher imply, or an error that says what to set.
func ChooseBackend(values *settings.Values, place launcher.Place) (Backend, error) {
	switch {
	case place.Rank < 0:
		return nil, errors.New(`start the program with "tutti run -n N -- PROGRAM", srun, mpirun or torchrun, ` +
			"or set TUTTI_RANK, TUTTI_SIZE, TUTTI_RENDEZVOUS and TUTTI_SECRET")
	case place.Size < 0:
		return nil, errors.New("set TUTTI_SIZE to the number of ranks, which in Kubernetes is the Job's completions")
	case place.Size == 1: // no other rank has to find it, so any name will do
		place.Job, place.Unique = rand.Text(), true
	}
	c := client{values, place}
	host, _, _ := net.SplitHostPort(values.Rendezvous)
	switch {
	case values.Directory != nil:
		return newDirectoryBackend(c)
	case values.Rendezvous == "" && (place.OneHost || place.Size == 1):
		return localBackend{c}, c.checkNamed("on this host")
	case !values.Secret.IsSet() && launcher.IsLoopback(host):
		return localBackend{c}, nil
	case values.Rendezvous == "" && place.Host == "":
		return nil, errors.New("the ranks may be on several hosts, and nothing names one: " +
			"set TUTTI_RENDEZVOUS to rank 0's host:port, to file:///a/shared/directory or to etcd://host:port/prefix, " +
			"and but for a file set TUTTI_SECRET, both the same for all")
	}
	return newFixedBackend(c), values.EnsureSecret()
}

// client is what every back end knows of its rank, and what they all do alike.
type client struct {
	*settings.Values
	place launcher.Place
}

func (client) Close() {}

// jobName tells the job from others that use the same host or directory.
func (c client) jobName() string {
	name := []string{c.Job, c.place.Job}
	if c.place.OneHost {
		name = append(name, c.place.Attempt, sys.BootID())
	}
	return fmt.Sprintf("%q", name)
}

// checkNamed fails unless jobName is this job's alone. A secret is not enough, since many jobs often have the same.
func (c client) checkNamed(where string) error {
	if c.Job != "" || c.place.Unique {
		return nil
	}
	return fmt.Errorf("nothing from %s tells this job from another %s, and their ranks would mix: "+
		"set TUTTI_JOB to a name that all its ranks have and no other job has", cmp.Or(c.place.Launcher, "TUTTI_RANK"), where)
}

const anotherJob = "is it given twice, or is another job there?"

var errDuplicateServer = errors.New("another rank 0 with this secret and job name waits there; " +
	anotherJob + " TUTTI_JOB tells jobs apart")

// serveOn runs the job's rendezvous on a port, and then gives up the caller's use of the port.
func (c client) serveOn(ctx context.Context, port *socket.Port, route wire.Route) (stop func()) {
	server := serveOn(port, route, c.Key(), c.IDLifetime)
	return func() { stopServer(ctx, server) }
}

// stopServer waits for a server to end. One that has decided may first answer its ranks, unless ctx has ended.
func stopServer(ctx context.Context, server *Server) {
	if !server.Decided() || ctx.Err() != nil {
		server.Close()
	}
	<-server.Done()
}

// alreadyServed reports whether another rank 0 of this job answers, before this one has begun to.
func (c client) alreadyServed(ctx context.Context, dial func(context.Context) (net.Conn, error)) bool {
	attempt, cancel := context.WithTimeout(ctx, c.Suspicion()/3)
	defer cancel()
	conn, err := dial(attempt)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// retry calls try until it succeeds, until it fails in a way that waiting cannot mend, or until ctx ends.
func retry[T any](ctx context.Context, c client, at Backend, try func(context.Context) (T, error)) (T, error) {
	const warnAfter = 10 * time.Second
	began := time.Now()
	warned := false
	var reason error // the last error that says more than that ctx has ended
	for pause := time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		attempt, cancel := context.WithTimeout(ctx, 2*c.Suspicion())
		result, err := try(attempt)
		cancel()
		if err == nil || isPermanent(err) {
			return result, err
		}
		if shortage := DescriptorShortage(err); shortage != nil {
			return result, shortage
		}
		if reason == nil || ctx.Err() == nil {
			reason = err
		}
		if !warned && time.Since(began) > warnAfter {
			warned = true
			c.Log.Warn("tutti: still waiting for the rendezvous", "rank", c.place.Rank, "at", at.String(), "error", err)
		}
		if !socket.Sleep(ctx, pause) {
			return result, fmt.Errorf("%w: %w", &failure.WaitError{Absent: []int{0}, Err: ctx.Err()}, reason)
		}
	}
}

func isPermanent(err error) bool {
	return errors.As(err, new(wire.IncompatibleError)) || errors.Is(err, socket.ErrOtherUser) || directory.IsPermanent(err)
}

// DescriptorShortage returns an error that names the limit if a back end
// has failed for want of file descriptors, and otherwise nil.
func DescriptorShortage(cause error) error {
	if socket.OutOfDescriptors(cause) {
		return socket.Shortage(cause)
	}
	// The resolver and etcd's client hide the cause, so see whether a descriptor is to be had.
	probe, err := os.Open(os.DevNull)
	if err == nil {
		_ = probe.Close()
	}
	if socket.OutOfDescriptors(err) {
		return socket.Shortage(err)
	}
	return nil
}
