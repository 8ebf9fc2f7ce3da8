package socket

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"
)

// defaultRetry is the kernel's own first interval between attempts, before it backs off.
const defaultRetry = time.Second

// connect opens a connection. The kernel doubles its wait after each unanswered attempt, so one
// attempt may notice the end of an outage as late again as the outage lasted. Therefore a fresh attempt
// starts at every retry, beside the first, which stays for a path whose round trip is longer than that.
func connect(ctx context.Context, network, address string, retry time.Duration) (net.Conn, error) {
	dialer := net.Dialer{KeepAlive: -1, Control: prepare}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	type result struct {
		conn net.Conn
		err  error
	}
	fresh := make(chan result, 1)
	retrying := time.AfterFunc(retry, func() {
		defer close(fresh)
		for ctx.Err() == nil {
			attempt, cancel := context.WithTimeout(ctx, retry)
			conn, err := dialer.DialContext(attempt, network, address)
			if err == nil || errors.Is(err, syscall.ECONNREFUSED) {
				fresh <- result{conn, err}
				stop()
			}
			<-attempt.Done()
			cancel()
		}
	})
	conn, err := dialer.DialContext(ctx, network, address)
	if retrying.Stop() {
		return conn, err
	}
	stop()
	other, answered := <-fresh
	if answered && err != nil {
		return other.conn, other.err
	}
	if other.conn != nil {
		_ = other.conn.Close()
	}
	return conn, err
}

// Grace returns the time to add to a silence limit between hosts, so that an outage of four fifths of
// the limit does no harm. After a cable has been out, the kernel asks for the peer's link address only once
// a second. A fifth of a long limit covers that.
func Grace(limit time.Duration) time.Duration {
	const resolution = 1200 * time.Millisecond // that second, and a handshake
	return min(max(resolution-limit/5, 0), limit/2)
}
