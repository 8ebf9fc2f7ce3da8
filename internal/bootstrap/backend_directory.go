package bootstrap

import (
	"cmp"
	"context"
	"errors"
	"net"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// directoryBackend is a shared directory or a prefix in etcd, in which rank 0 leaves its address while it waits.
type directoryBackend struct {
	client
	directory *directory.Directory
}

func newDirectoryBackend(c client) (Backend, error) {
	if err := c.checkNamed("at TUTTI_RENDEZVOUS"); err != nil {
		return nil, err
	}
	if err := c.EnsureSecret(); err != nil {
		return nil, cmp.Or(DescriptorShortage(err), err)
	}
	d, err := directory.Open(c.Directory, c.Secret, "rank 0 of "+c.jobName(), c.TLS)
	return &directoryBackend{client: c, directory: d}, err
}

func (b *directoryBackend) String() string { return "TUTTI_RENDEZVOUS, " + b.Rendezvous }
func (b *directoryBackend) Close()         { b.directory.Close() }

func (b *directoryBackend) Serve(ctx context.Context) (stop func(), err error) {
	listener, err := Listen(b.Values, false)
	if err != nil {
		return nil, err
	}
	entry := directory.Entry{Token: wire.Random(), Addresses: listener.Addresses}
	stopServing := b.serveOn(ctx, listener.Port, rendezvousRoute(entry.Token))
	if b.alreadyServed(ctx, b.dial) {
		stopServing()
		return nil, errDuplicateServer
	}
	withdraw, err := retry(ctx, b.client, b, func(ctx context.Context) (func(), error) { return b.directory.Announce(ctx, entry) })
	if err != nil {
		stopServing()
		return nil, err
	}
	return func() {
		withdraw()
		stopServing()
	}, nil
}

func (b *directoryBackend) Find(context.Context) (Rendezvous, error) {
	dial := func(ctx context.Context) (net.Conn, error) { return retry(ctx, b.client, b, b.dial) }
	return Rendezvous{Secret: b.Key(), Dial: dial}, nil
}

// dial tries all entries at once, since one that an earlier run has left may lead nowhere.
func (b *directoryBackend) dial(ctx context.Context) (net.Conn, error) {
	entries, err := b.directory.Entries(ctx)
	if err != nil {
		return nil, err
	}
	var locality socket.Locality
	locality.Own, _ = socket.LocalAddresses(nil) // it only improves the order
	var candidates []socket.Candidate
	for _, e := range entries {
		target := socket.Target{Secret: b.Key(), Route: rendezvousRoute(e.Token), From: b.place.Rank}
		for _, address := range locality.Order(e.Addresses, false) {
			candidates = append(candidates, socket.Candidate{Address: address, Target: target})
		}
	}
	if candidates == nil {
		return nil, errors.New("no rank 0 with this secret and job name has left its address there")
	}
	return socket.DialAny(ctx, candidates)
}
