package communicator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/launcher"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// venue is where ranks that have no ID find rank 0.
type venue interface {
	fmt.Stringer
	// serve starts the rendezvous, on rank 0.
	serve(context.Context) (stop func(), err error)
	find(context.Context) (meeting, error)
	close()
}

// guest is a rank on its way to a venue.
type guest struct {
	*settings.Values
	place launcher.Place
}

func (guest) close() {}

// jobName tells the job from others that meet on its host or in its directory.
func (g guest) jobName() string {
	name := []string{g.Job, g.place.Job}
	if g.place.OneHost {
		name = append(name, g.place.Attempt, sys.BootID())
	}
	return fmt.Sprintf("%q", name)
}

// checkNamed fails unless jobName is this job's alone. A secret is not enough, since many jobs often have the same.
func (g guest) checkNamed(where string) error {
	if g.Job != "" || g.place.Unique {
		return nil
	}
	return fmt.Errorf("nothing from %s tells this job from another %s, and their ranks would mix: set TUTTI_JOB to a name that all its ranks have and no other job has",
		cmp.Or(g.place.Launcher, "TUTTI_RANK"), where)
}

const anotherJob = "is it given twice, or is another job there?"

var errRival = errors.New("another rank 0 with this secret and job name waits there; " + anotherJob + " TUTTI_JOB tells jobs apart")

// outOfDescriptors returns an error that names the limit, if an attempt has failed for want of file descriptors, and otherwise nil.
func outOfDescriptors(failure error) error {
	if !socket.OutOfDescriptors(failure) {
		// The resolver and etcd's client hide the cause, so see whether a descriptor is to be had.
		probe, err := os.Open(os.DevNull)
		if err == nil {
			_ = probe.Close()
		}
		if !socket.OutOfDescriptors(err) {
			return nil
		}
		failure = err
	}
	return socket.Shortage(failure)
}

// host runs a rendezvous on a port, and then gives up its use of that.
func (g guest) host(ctx context.Context, on *socket.Port, route wire.Route) (stop func()) {
	server := bootstrap.NewServer(g.IDLifetime, func() {
		on.Unhandle(route)
		on.Close()
	})
	on.Handle(route, g.Key(), server.Serve)
	return func() { dismiss(ctx, server) }
}

// findsRival reports whether a rank 0 of this job answers, before this one has begun to.
func (g guest) findsRival(ctx context.Context, dial func(context.Context) (net.Conn, error)) bool {
	attempt, cancel := context.WithTimeout(ctx, g.Suspicion()/3)
	defer cancel()
	rival, err := dial(attempt)
	if err == nil {
		_ = rival.Close()
	}
	return err == nil
}

func dismiss(ctx context.Context, server *bootstrap.Server) {
	if !server.Decided() || ctx.Err() != nil {
		server.Close()
	}
	<-server.Done()
}

// await tries something until it works, never can, or ctx ends.
func await[T any](ctx context.Context, g guest, at venue, try func(context.Context) (T, error)) (T, error) {
	const warnAfter = 10 * time.Second
	began, warned := time.Now(), false
	var telling error
	for pause := time.Millisecond; ; pause = min(pause*3/2, 200*time.Millisecond) {
		attempt, cancel := context.WithTimeout(ctx, 2*g.Suspicion())
		result, err := try(attempt)
		cancel()
		if err == nil || errors.As(err, new(wire.IncompatibleError)) || errors.Is(err, socket.ErrOtherUser) || directory.Hopeless(err) {
			return result, err
		}
		if shortage := outOfDescriptors(err); shortage != nil {
			return result, shortage
		}
		if telling == nil || ctx.Err() == nil {
			telling = err
		}
		if !warned && time.Since(began) > warnAfter {
			warned = true
			g.Log.Warn("tutti: still waiting for the rendezvous", "rank", g.place.Rank, "at", at.String(), "error", err)
		}
		if !socket.Sleep(ctx, pause) {
			return result, fmt.Errorf("%w: %w", &failure.WaitError{Absent: []int{0}, Err: ctx.Err()}, telling)
		}
	}
}

// fixedVenue is a host that all ranks were told, with the first of some ports that is free there.
type fixedVenue struct {
	guest
	name    string
	literal netip.Addr // that, unless it is a name
	ports   []uint16
	route   wire.Route
}

func newFixedVenue(g guest) *fixedVenue {
	job := hashOf(g.Job, g.place.JobAtHost)
	at := &fixedVenue{guest: g, name: g.place.Host, route: wire.Route{Token: job, Purpose: wire.Rendezvous}}
	if host, number, err := net.SplitHostPort(g.Rendezvous); err == nil {
		n, _ := strconv.ParseUint(number, 10, 16) // checked as a setting
		at.name, at.ports = host, []uint16{uint16(n)}
	} else {
		const first, count, tries = 20000, 9000, 4 // below the kernel's choices, and torchrun's
		for try := range tries {
			at.ports = append(at.ports, uint16(first+hashOf(g.Job, g.place.JobAtHost, strconv.Itoa(try))/2%count))
		}
	}
	if strings.EqualFold(at.name, "localhost") {
		at.name = "127.0.0.1"
	}
	at.literal, _ = netip.ParseAddr(at.name)
	return at
}

func (at *fixedVenue) String() string {
	if at.Rendezvous != "" {
		return "TUTTI_RENDEZVOUS, " + at.Rendezvous
	}
	return fmt.Sprintf("%s, which %s names for rank 0, on one of the ports %v (TUTTI_RENDEZVOUS would choose another)", at.name, at.place.Launcher, at.ports)
}

func (at *fixedVenue) serve(ctx context.Context) (stop func(), err error) {
	// A name may stand for loopback here and for a real address elsewhere, and an
	// address may be translated on its way here. So all but our own mean any.
	bound := ""
	if own, _ := socket.LocalAddresses(nil); at.literal.IsLoopback() || slices.Contains(own, at.literal) {
		bound = at.name
	}
	for i, number := range at.ports {
		var listening *socket.Port
		listening, err = socket.OpenAt("tcp", net.JoinHostPort(bound, strconv.Itoa(int(number))))
		switch {
		case err == nil:
			return at.host(ctx, listening, at.route), nil
		case !errors.Is(err, syscall.EADDRINUSE):
			return nil, err
		case i+1 < len(at.ports) && at.findsRival(ctx, at.dial): // on the next port, each could get the other's ranks
			return nil, errRival
		}
	}
	return nil, fmt.Errorf("%s %w", anotherJob, err)
}

func (at *fixedVenue) find(context.Context) (meeting, error) {
	return meeting{secret: at.Key(), loopback: at.literal.IsLoopback(), dial: func(ctx context.Context) (net.Conn, error) {
		return await(ctx, at.guest, at, at.dial)
	}}, nil
}

func (at *fixedVenue) dial(ctx context.Context) (net.Conn, error) {
	resolved, err := socket.Resolve(ctx, net.JoinHostPort(at.name, "0"))
	if err != nil {
		return nil, err
	}
	var addresses []netip.AddrPort
	for _, number := range at.ports {
		for _, address := range resolved {
			addresses = append(addresses, netip.AddrPortFrom(address.Addr(), number))
		}
	}
	return socket.Dial(ctx, addresses, socket.Target{Secret: at.Key(), Route: at.route, From: at.place.Rank})
}

// listedVenue is a directory, in which rank 0 leaves its address while it waits.
type listedVenue struct {
	guest
	directory *directory.Directory
}

func newListedVenue(g guest) (venue, error) {
	if err := g.checkNamed("at TUTTI_RENDEZVOUS"); err != nil {
		return nil, err
	}
	if err := g.EnsureSecret(); err != nil {
		return nil, cmp.Or(outOfDescriptors(err), err)
	}
	d, err := directory.Open(g.Directory, g.Secret, "rank 0 of "+g.jobName(), g.TLS)
	return &listedVenue{guest: g, directory: d}, err
}

func (at *listedVenue) String() string { return "TUTTI_RENDEZVOUS, " + at.Rendezvous }
func (at *listedVenue) close()         { at.directory.Close() }

func (at *listedVenue) serve(ctx context.Context) (stop func(), err error) {
	listening, err := listen(at.Values, false)
	if err != nil {
		return nil, err
	}
	entry := directory.Entry{Token: wire.Random(), Addresses: listening.addresses}
	stopHosting := at.host(ctx, listening.Port, wire.Route{Token: entry.Token, Purpose: wire.Rendezvous})
	if at.findsRival(ctx, at.dial) {
		stopHosting()
		return nil, errRival
	}
	withdraw, err := await(ctx, at.guest, at, func(ctx context.Context) (func(), error) { return at.directory.Announce(ctx, entry) })
	if err != nil {
		stopHosting()
		return nil, err
	}
	return func() {
		withdraw()
		stopHosting()
	}, nil
}

func (at *listedVenue) find(context.Context) (meeting, error) {
	return meeting{secret: at.Key(), dial: func(ctx context.Context) (net.Conn, error) { return await(ctx, at.guest, at, at.dial) }}, nil
}

// dial tries all entries at once, since one that an earlier attempt has left may lead nowhere.
func (at *listedVenue) dial(ctx context.Context) (net.Conn, error) {
	entries, err := at.directory.Entries(ctx)
	if err != nil {
		return nil, err
	}
	own, _ := socket.LocalAddresses(nil) // it only improves the order
	var ways []socket.Candidate
	for _, e := range entries {
		for _, address := range (socket.Locality{Own: own}).Order(e.Addresses, false) {
			ways = append(ways, socket.Candidate{Address: address, Target: socket.Target{Secret: at.Key(), Route: wire.Route{Token: e.Token, Purpose: wire.Rendezvous}, From: at.place.Rank}})
		}
	}
	if ways == nil {
		return nil, errors.New("no rank 0 with this secret and job name has left its address there")
	}
	return socket.DialAny(ctx, ways)
}
