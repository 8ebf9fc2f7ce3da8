package onesided

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A link begins with a meeting, on a connection of its own. Both ends may ask for one at once. So the
// agent with the lower incarnation leads, whoever dialed, and holds one meeting at a time with each peer.

// card is how an agent introduces itself.
type card struct {
	Incarnation uint64
	Address     string
	Host        string   // the same for agents that can share memory, and empty if this one may not
	Transports  kind.Set // those between hosts that it can use
	Silence     time.Duration

	at []netip.AddrPort // where this end can dial it, the surest first
}

func (k *card) Fields(c *wire.Codec) {
	wire.Number(c, &k.Incarnation)
	c.String(&k.Address)
	c.String(&k.Host)
	wire.Number(c, &k.Transports)
	wire.Number(c, &k.Silence)
	_, err := parseAddress(k.Address)
	c.Require(err == nil && k.Silence >= time.Millisecond)
}

func (k *card) between(other *card) kind.Set { return k.Transports & other.Transports }

func (a *Agent) leads(theirs *card) bool { return a.card.Incarnation < theirs.Incarnation }

// proposal is the leader's first word, and the follower's answer.
type proposal struct {
	Kept  uint64 // the number of the link that it has, or 0
	Fresh uint64 // that of a new one, unless both have the same
}

func (p *proposal) Fields(c *wire.Codec) {
	wire.Number(c, &p.Kept)
	wire.Number(c, &p.Fresh)
}

type meeting struct {
	agent   *Agent
	conn    net.Conn
	theirs  card
	address string // by which this end knows the peer
	dialed  bool
	began   time.Time

	lifeline *lifeline // of the link that it has made, if that is between hosts
	cut      bool      // the connection ended just after the link was made
}

var errSuperseded = errors.New("it has linked anew")

// call reaches an agent by any of some ways, and reads its card.
func (a *Agent) call(ctx context.Context, ways ...socket.Candidate) (conn net.Conn, theirs card, err error) {
	conn, err = socket.Retry(ctx, func() (net.Conn, error) {
		conn, err := socket.DialAny(ctx, ways)
		if err != nil {
			return nil, withoutUnroutable(err)
		}
		return conn, socket.WithContext(ctx, conn, func() error { return wire.Read(conn, &theirs) })
	})
	return conn, theirs, err
}

// attend counts a meeting among those that Close waits for, and bounds it. Its caller must call done.
func (a *Agent) attend(ctx context.Context) (_ context.Context, done func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, nil, ErrClosed
	}
	a.meetings.Add(1)
	ctx, cancel := context.WithTimeout(ctx, 2*a.values.Suspicion())
	stop := context.AfterFunc(a.life, cancel)
	return ctx, func() { stop(); cancel(); a.meetings.Done() }, nil
}

func (a *Agent) dial(outer context.Context, address string) (err error) {
	m := meeting{agent: a, address: address, dialed: true, began: time.Now()}
	ctx, done, err := a.attend(outer)
	if err != nil {
		return err
	}
	defer done()
	defer func() {
		if err != nil {
			a.countFailure(m.began)
		}
		if ended := outer.Err(); err != nil && ended != nil && !errors.Is(err, ended) {
			err = fmt.Errorf("%w: %w", ended, err)
		} else if err != nil && a.life.Err() != nil {
			err = ErrClosed
		}
	}()
	ways, err := a.waysTo(ctx, address)
	if err != nil {
		return err
	}
	m.conn, m.theirs, err = a.call(ctx, ways...)
	if err != nil {
		return err
	}
	if m.theirs.Incarnation == a.card.Incarnation {
		_ = m.conn.Close()
		return invalid("that is this agent's own address")
	}
	m.theirs.at = []netip.AddrPort{remoteOf(m.conn)}
	return m.within(ctx, func() error { return wire.Write(m.conn, &a.card) })
}

func remoteOf(conn net.Conn) netip.AddrPort {
	at := conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

// welcome takes a connection from an agent that has proved the secret.
func (a *Agent) welcome(conn net.Conn, _ wire.Hello) {
	ctx, done, err := a.attend(context.Background())
	if err != nil {
		_ = conn.Close()
		return
	}
	defer done()
	m := meeting{agent: a, conn: conn, began: time.Now()}
	_ = m.within(ctx, func() error { // the dialer reports it
		if err := cmp.Or(wire.Write(conn, &a.card), wire.Read(conn, &m.theirs)); err != nil {
			return err
		}
		told, err := parseAddress(m.theirs.Address)
		if err != nil {
			return err
		}
		m.address, m.theirs.at = m.theirs.Address, wayBack(told, remoteOf(conn).Addr())
		return nil
	})
}

// within holds the meeting, after an introduction, until ctx ends. It then closes the connection, or makes it the new link's lifeline.
func (m *meeting) within(ctx context.Context, introduce func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = m.conn.Close() })
	err := introduce()
	if err == nil {
		err = m.hold(ctx)
	}
	stop()
	if err == nil && m.lifeline != nil {
		m.lifeline.start(m.conn, m.cut)
	} else {
		_ = m.conn.Close()
	}
	if p, _ := m.agent.at(m.address); err != nil && p != nil && p.ending.Load() {
		return errLeaving
	}
	if err != nil && ctx.Err() != nil {
		return errors.New("it stopped answering")
	}
	return err
}

func (m *meeting) hold(ctx context.Context) error {
	a, leads := m.agent, m.agent.leads(&m.theirs)
	var own, theirs proposal
	if !leads {
		if err := wire.Read(m.conn, &theirs); err != nil {
			return err
		}
	}
	release, err := a.takeTurn(ctx, m.theirs.Incarnation)
	if err != nil {
		return err
	}
	defer release()
	old, err := a.settled(ctx, m.theirs.Incarnation)
	if err != nil {
		return err
	}
	if own.Fresh = theirs.Fresh; leads {
		own.Fresh = a.numbers.Add(1)
	}
	if old != nil {
		own.Kept = old.number
	}
	if err = wire.Write(m.conn, &own); err == nil && leads {
		err = wire.Read(m.conn, &theirs)
	}
	switch {
	case err != nil:
		return err
	case own.Kept > own.Fresh:
		return errors.New("a later meeting has overtaken this one")
	case old != nil && own.Kept == theirs.Kept:
		a.alias(old, m.address)
		return nil
	case old != nil:
		old.drop(errSuperseded)
	}
	p := a.newPeer(m.theirs, own.Fresh, m.address)
	if p.route, err = m.join(ctx, p); err != nil {
		return err
	}
	a.add(p, m.began)
	// So that when Link returns, the other end can use the link too. If this fails, the link finds out why by itself.
	m.cut = m.agree(nil) != nil
	return nil
}

func (m *meeting) join(ctx context.Context, p *peer) (route, error) {
	own, why := &m.agent.card, errNoTransport
	if own.Host != "" && own.Host == m.theirs.Host {
		r, err := m.joinNearby(ctx, p)
		if err == nil || ctx.Err() != nil || !errors.As(err, new(*trouble)) {
			return r, err
		}
		m.agent.values.Log.Warn("tutti: cannot share memory", "agent", p.address, "error", err)
		why = fmt.Errorf("%w: %w", why, err)
	}
	if own.between(&m.theirs) == 0 {
		return nil, fmt.Errorf("%w: %w", tutti.ErrInvalidUsage, why)
	}
	return m.joinDistant(ctx, p)
}

// trouble is a failure that both ends know of, so that they are still in step.
type trouble struct{ error }

func (t *trouble) Unwrap() error { return t.error }

// agree tells the other end how a step went here, and fails unless it went well at both.
func (m *meeting) agree(own error) error {
	var told, heard text
	if own != nil {
		told = text(own.Error())
	}
	switch err := cmp.Or(wire.Write(m.conn, &told), wire.Read(m.conn, &heard)); {
	case err != nil:
		return cmp.Or(own, err)
	case own != nil:
		return &trouble{own}
	case heard != "":
		return &trouble{fmt.Errorf("at the peer: %s", heard)}
	}
	return nil
}

// faults makes the agent that asked for the link rank 0 in fault rules, and the other rank 1.
func (m *meeting) faults() inject.Site {
	site := inject.Site{Set: m.agent.values.Faults, Rank: 1, Log: m.agent.values.Log}
	if m.dialed {
		site.Rank = 0
	}
	return site
}
