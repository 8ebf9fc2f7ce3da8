package elastic

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// listing is a process's part in the directory through which identical processes find each other.
//
// One may found the group only if, after posting its entry, it finds no other that is alive. Of two that post, the
// later sees the earlier, so at most one does. Of those that see each other, all but the lowest withdraw, so one does.
type listing struct {
	*directory.Directory
	values   *settings.Values
	own      directory.Entry
	withdraw func() // nil unless its entry is posted
}

func presence(token uint64) wire.Route { return wire.Route{Purpose: wire.Presence, Token: token} }

func newListing(ctx context.Context, values *settings.Values, at *door) (*listing, error) {
	l := &listing{values: values, own: directory.Entry{Token: wire.Random(), Network: strings.TrimSpace(sys.BootID()) + sys.Namespace("net")}}
	for _, address := range at.addresses {
		resolved, err := port.Resolve(ctx, address)
		if err != nil {
			return nil, err
		}
		l.own.Addresses = append(l.own.Addresses, resolved...)
	}
	var err error
	if l.Directory, err = directory.Open(values.Directory, values.Secret, "elastic", values.TLS); err != nil {
		return nil, err
	}
	at.port.Handle(presence(l.own.Token), values.Key(), func(conn net.Conn, _ wire.Hello) { _ = conn.Close() })
	return l, nil
}

func (l *listing) post(ctx context.Context) (err error) {
	if l.withdraw == nil {
		l.withdraw, err = l.Announce(ctx, l.own)
	}
	return err
}

func (l *listing) unpost() {
	if l.withdraw != nil {
		l.withdraw()
		l.withdraw = nil
	}
}

func (l *listing) close() {
	l.unpost()
	l.Close()
}

func (l *listing) others(ctx context.Context) ([]directory.Entry, error) {
	entries, err := l.Entries(ctx)
	return slices.DeleteFunc(entries, func(e directory.Entry) bool { return e.Token == l.own.Token }), err
}

func doorsOf(entries []directory.Entry) (doors []string) {
	for _, e := range entries {
		for _, address := range e.Addresses {
			doors = append(doors, address.String())
		}
	}
	return doors
}

// search returns some doors, one of which is a member's; or none, if this process is to found the group.
func (l *listing) search(ctx context.Context) (doors []string, err error) {
	const warnAfter = 10 * time.Second
	warning := time.Now().Add(warnAfter)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		doors, obstacle := l.look(ctx)
		if obstacle == nil || errors.As(obstacle, new(wire.UnfitError)) || directory.Hopeless(obstacle) {
			return doors, obstacle
		}
		if err == nil || ctx.Err() == nil {
			err = obstacle
		}
		if time.Now().After(warning) {
			warning = time.Now().Add(6 * warnAfter)
			l.values.Log.Warn("tutti: still looking for the group", "rendezvous", l.values.Rendezvous, "error", err)
		}
		if !port.Pause(ctx, pause) {
			return nil, fmt.Errorf("%w while looking for the group: %w", ctx.Err(), err)
		}
	}
}

var errUndecided = errors.New("other processes have entries there, but none answers as a member; can this host reach their TUTTI_IFACE?")

func (l *listing) look(ctx context.Context) (doors []string, err error) {
	posted := l.withdraw != nil
	others, err := l.others(ctx)
	if err != nil {
		return nil, err
	}
	if doors = doorsOf(others); doors != nil {
		conn, err := knock(ctx, doors, l.values)
		if err == nil {
			_ = conn.Close()
			return doors, l.post(ctx)
		}
		if errors.As(err, new(wire.UnfitError)) {
			return nil, err
		}
	}
	alive := l.alive(ctx, others)
	switch {
	case posted && len(alive) == 0:
		return nil, nil
	case slices.ContainsFunc(alive, func(token uint64) bool { return token < l.own.Token }):
		l.unpost()
	default:
		if err := l.post(ctx); err != nil {
			return nil, err
		}
	}
	return nil, errUndecided
}

// alive returns the tokens of the entries whose processes are not known to be gone. One from another host counts until
// it expires: its addresses may lead elsewhere from here, as that of the bridge which every host has does.
func (l *listing) alive(ctx context.Context, entries []directory.Entry) (tokens []uint64) {
	ctx, cancel := context.WithTimeout(ctx, l.values.Silence)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	turns := make(chan struct{}, 64)
	for _, e := range entries {
		turns <- struct{}{}
		asking.Go(func() {
			defer func() { <-turns }()
			if e.Network != l.own.Network || !l.isGone(ctx, e) {
				mu.Lock()
				defer mu.Unlock()
				tokens = append(tokens, e.Token)
			}
		})
	}
	asking.Wait()
	return tokens
}

func (l *listing) isGone(ctx context.Context, e directory.Entry) bool {
	conn, err := port.Dial(ctx, e.Addresses, port.Target{Secret: l.values.Key(), Route: presence(e.Token)})
	if err == nil {
		_ = conn.Close()
	}
	return port.Gone(err)
}
