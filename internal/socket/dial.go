package socket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// stagger is the head start that an address gets over the next one.
const stagger = 150 * time.Millisecond

// commit tells an acceptor that, of the connections that raced, this is the one.
var commit = []byte{1}

// Target says which process and route a dial must reach, and which rank is dialing.
type Target struct {
	Secret      wire.Secret
	Route       wire.Route
	From        int
	Incarnation wire.Incarnation // that must answer, or 0 for any
	Retry       time.Duration    // between attempts to connect that get no answer, or 0 for a second
}

// Attempt is one address that did not work.
type Attempt struct {
	Address netip.AddrPort
	Err     error
}

// DialError lists every address tried.
type DialError []Attempt

func (e DialError) Error() string {
	tried := make([]string, len(e))
	for i, attempt := range e {
		tried[i] = fmt.Sprintf("%v (%v)", attempt.Address, attempt.Err)
	}
	return "tried " + strings.Join(tried, ", ")
}

// Unwrap returns each address's error.
func (e DialError) Unwrap() []error {
	errs := make([]error, len(e))
	for i, attempt := range e {
		errs[i] = attempt.Err
	}
	return errs
}

// Refused reports whether a dial failed because the target seems not to be there: at every
// address, nothing listens or something else does. A firewall can forge that, so it is no proof of a death.
func Refused(err error) bool {
	var attempts DialError
	if !errors.As(err, &attempts) {
		return false
	}
	for _, attempt := range attempts {
		if !errors.Is(attempt.Err, syscall.ECONNREFUSED) && !errors.Is(attempt.Err, wire.ErrUnauthenticated) &&
			!errors.As(attempt.Err, new(wire.IncompatibleError)) {
			return false
		}
	}
	return true
}

// Dial returns a connection through the first address at which the target
// proves itself. An address that fails, or is slow, lets the next one start.
func Dial(ctx context.Context, addresses []netip.AddrPort, target Target) (net.Conn, error) {
	candidates := make([]Candidate, len(addresses))
	for i, address := range addresses {
		candidates[i] = Candidate{address, target}
	}
	return DialAny(ctx, candidates)
}

// Candidate is an address, and whom to expect there.
type Candidate struct {
	Address netip.AddrPort
	Target
}

// DialAny is Dial for any one of several targets.
func DialAny(ctx context.Context, candidates []Candidate) (net.Conn, error) {
	type result struct {
		index int
		conn  net.Conn
		err   error
	}
	racing, stop := context.WithCancel(ctx)
	defer stop()
	results := make(chan result, len(candidates))
	attempts := make(DialError, 0, len(candidates))
	var winner net.Conn
	for ended := 0; ; {
		var turn <-chan time.Time
		if index := len(attempts); index < len(candidates) && winner == nil {
			attempts = append(attempts, Attempt{Address: candidates[index].Address})
			turn = time.After(stagger)
			go func() {
				conn, err := dialAndAuthenticate(racing, "tcp", candidates[index].Address.String(), candidates[index].Target)
				results <- result{index, conn, err}
			}()
		}
		if ended == len(attempts) {
			break
		}
		select {
		case <-turn:
		case r := <-results:
			ended++
			if r.err == nil && winner == nil {
				_, r.err = r.conn.Write(commit)
				if r.err == nil {
					winner = r.conn
					stop()
				}
			}
			attempts[r.index].Err = brief(r.err)
			if r.conn != nil && r.conn != winner {
				_ = r.conn.Close()
			}
		}
	}
	if winner == nil {
		return nil, attempts
	}
	return winner, nil
}

// Retry calls dial until it succeeds, its target seems gone, this process is lastingly out of descriptors, or ctx ends.
func Retry(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error) {
	return RetryUntil(ctx, func(err error) bool { return Refused(err) || LastingShortage(err) }, dial)
}

// RetryUntil calls dial until it succeeds, fails with an error that is final, or ctx ends.
func RetryUntil(ctx context.Context, final func(error) bool, dial func() (net.Conn, error)) (net.Conn, error) {
	var reported error
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := dial()
		if err == nil || final(err) {
			return conn, err
		}
		if reported == nil || ctx.Err() == nil {
			reported = err // an attempt that was cut short says less
		}
		if !Sleep(ctx, pause) {
			return nil, reported
		}
	}
}

// Sleep sleeps, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// DialUnix reaches a target at a Unix address.
func DialUnix(ctx context.Context, address string, target Target) (*net.UnixConn, error) {
	conn, err := dialAndAuthenticate(ctx, "unix", address, target)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Write(commit); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn.(*net.UnixConn), nil
}

// WithContext runs use, and closes conn if use fails or ctx ends meanwhile.
func WithContext(ctx context.Context, conn net.Conn, use func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := use()
	if !stop() {
		err = errNoAnswer
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

var errNoAnswer = errors.New("no answer")

// dialAndAuthenticate connects to one address, and runs the handshake and TLS. The acceptor then waits for commit.
func dialAndAuthenticate(ctx context.Context, network, address string, target Target) (net.Conn, error) {
	conn, err := connect(ctx, network, address, cmp.Or(target.Retry, defaultRetry))
	if err != nil {
		NoteShortage(err)
		if ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
			err = errNoAnswer
		}
		return nil, err
	}
	paceIfRemote(conn)
	var established net.Conn
	err = WithContext(ctx, conn, func() error {
		answered, err := wire.Introduce(conn, target.Secret, target.Route, target.From)
		if err == nil && target.Incarnation != 0 && answered != target.Incarnation {
			return wire.ErrUnauthenticated
		}
		if err == nil {
			established, err = startTLS(conn, target.Secret, true)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return established, nil
}

// brief drops the addresses that package net repeats in its errors.
func brief(err error) error {
	if OutOfDescriptors(err) {
		return Shortage(err)
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return err
}
