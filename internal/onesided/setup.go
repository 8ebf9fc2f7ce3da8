package onesided

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A link is set up on a TCP connection of its own, whose handshake proves the secret:
//
//  1. The agent that was dialed sends its agentInfo, and the one that dialed answers with its own.
//  2. They exchange proposals, which show whether both still have an earlier link. If so, they keep it.
//  3. They make the link's connection, in shared memory if they can. After each step they exchange its status.
//
// Both agents may dial at once. So the one with the lower incarnation leads, whoever dialed, and each runs one setup
// at a time with a given peer. Between hosts, the setup's connection stays open as the link's lifeline.

// agentInfo is what an agent tells another about itself.
type agentInfo struct {
	Incarnation uint64 // a random number for this life of the agent
	Address     string
	Host        string        // the same for agents that can share memory, and empty if this one may not
	Transports  kind.Set      // those that it can use between hosts
	Silence     time.Duration // its silence limit

	dialAt []netip.AddrPort // where this end can dial it, the surest first; not sent
}

func (i *agentInfo) Fields(c *wire.Codec) {
	wire.Number(c, &i.Incarnation)
	c.String(&i.Address)
	c.String(&i.Host)
	wire.Number(c, &i.Transports)
	wire.Number(c, &i.Silence)
	_, err := parseAddress(i.Address)
	c.Require(err == nil && i.Silence >= time.Millisecond)
}

// commonTransports returns the transports that both agents can use between hosts.
func (i *agentInfo) commonTransports(other *agentInfo) kind.Set {
	return i.Transports & other.Transports
}

func (a *Agent) leads(theirs *agentInfo) bool { return a.info.Incarnation < theirs.Incarnation }

// proposal is the leader's first message, and the follower's answer.
type proposal struct {
	Kept  uint64 // the number of the link that the sender has, or 0
	Fresh uint64 // the number for a new link, which is made unless both have the same one
}

func (p *proposal) Fields(c *wire.Codec) {
	wire.Number(c, &p.Kept)
	wire.Number(c, &p.Fresh)
}

// linkSetup is one end of the setup of a link. It belongs to the goroutine that runs it.
type linkSetup struct {
	agent   *Agent
	conn    net.Conn
	theirs  agentInfo
	address string // by which this end knows the peer
	dialed  bool
	began   time.Time

	lifeline *lifeline // of the link that it has made, if that is between hosts
	cut      bool      // conn ended just after the link was made
}

var (
	errSuperseded  = errors.New("it has linked anew")
	errNoTransport = errors.New("the two agents have no transport in common")
)

// connect dials an agent at any of some addresses, and reads its agentInfo.
func (a *Agent) connect(ctx context.Context, candidates ...socket.Candidate) (conn net.Conn, theirs agentInfo, err error) {
	conn, err = socket.Retry(ctx, func() (net.Conn, error) {
		conn, err := socket.DialAny(ctx, candidates)
		if err != nil {
			return nil, withoutUnroutable(err)
		}
		return conn, socket.WithContext(ctx, conn, func() error { return wire.Read(conn, &theirs) })
	})
	return conn, theirs, err
}

// beginSetup counts a setup among those that Close waits for, and bounds its time. The caller must call done.
func (a *Agent) beginSetup(ctx context.Context) (_ context.Context, done func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, nil, ErrClosed
	}
	a.setups.Add(1)
	ctx, cancel := context.WithTimeout(ctx, 2*a.values.Suspicion())
	stop := context.AfterFunc(a.life, cancel)
	return ctx, func() {
		stop()
		cancel()
		a.setups.Done()
	}, nil
}

// dial sets up a link to the agent at an address.
func (a *Agent) dial(outer context.Context, address string) (err error) {
	s := linkSetup{agent: a, address: address, dialed: true, began: time.Now()}
	ctx, done, err := a.beginSetup(outer)
	if err != nil {
		return err
	}
	defer done()
	defer func() {
		if err != nil {
			a.countFailure(s.began)
		}
		if ended := outer.Err(); err != nil && ended != nil && !errors.Is(err, ended) {
			err = fmt.Errorf("%w: %w", ended, err)
		} else if err != nil && a.life.Err() != nil {
			err = ErrClosed
		}
	}()
	candidates, err := a.candidates(ctx, address)
	if err != nil {
		return err
	}
	s.conn, s.theirs, err = a.connect(ctx, candidates...)
	if err != nil {
		return err
	}
	if s.theirs.Incarnation == a.info.Incarnation {
		_ = s.conn.Close()
		return invalid("that is this agent's own address")
	}
	s.theirs.dialAt = []netip.AddrPort{remoteOf(s.conn)}
	return s.run(ctx, func() error { return wire.Write(s.conn, &a.info) })
}

func remoteOf(conn net.Conn) netip.AddrPort {
	at := conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

// accept sets up a link with an agent that has dialed this one, and has proved the secret.
func (a *Agent) accept(conn net.Conn, _ wire.Hello) {
	ctx, done, err := a.beginSetup(context.Background())
	if err != nil {
		_ = conn.Close()
		return
	}
	defer done()
	s := linkSetup{agent: a, conn: conn, began: time.Now()}
	_ = s.run(ctx, func() error { // the agent that dialed reports any error
		if err := cmp.Or(wire.Write(conn, &a.info), wire.Read(conn, &s.theirs)); err != nil {
			return err
		}
		told, err := parseAddress(s.theirs.Address)
		if err != nil {
			return err
		}
		s.address = s.theirs.Address
		s.theirs.dialAt = dialBackAddresses(told, remoteOf(conn).Addr())
		return nil
	})
}

// run carries out the setup until ctx ends, starting with the caller's part of step 1. It then closes the connection, or
// makes it the new link's lifeline.
func (s *linkSetup) run(ctx context.Context, exchangeInfo func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = s.conn.Close() })
	err := exchangeInfo()
	if err == nil {
		err = s.negotiate(ctx)
	}
	stop()
	if err == nil && s.lifeline != nil {
		s.lifeline.start(s.conn, s.cut)
	} else {
		_ = s.conn.Close()
	}
	if p, _ := s.agent.peerAt(s.address); err != nil && p != nil && p.ending.Load() {
		return errUnlinking
	}
	if err != nil && ctx.Err() != nil {
		return errors.New("it stopped answering")
	}
	return err
}

// negotiate runs steps 2 and 3. If it returns nil, the agent has a link to the peer, old or new.
func (s *linkSetup) negotiate(ctx context.Context) error {
	a := s.agent
	leads := a.leads(&s.theirs)
	var own, theirs proposal
	if !leads {
		if err := wire.Read(s.conn, &theirs); err != nil {
			return err
		}
	}
	release, err := a.lockSetup(ctx, s.theirs.Incarnation)
	if err != nil {
		return err
	}
	defer release()
	old, err := a.currentPeer(ctx, s.theirs.Incarnation)
	if err != nil {
		return err
	}
	own.Fresh = theirs.Fresh
	if leads {
		own.Fresh = a.numbers.Add(1)
	}
	if old != nil {
		own.Kept = old.number
	}
	err = wire.Write(s.conn, &own)
	if err == nil && leads {
		err = wire.Read(s.conn, &theirs)
	}
	switch {
	case err != nil:
		return err
	case own.Kept > own.Fresh:
		return errors.New("a later link setup has overtaken this one")
	case old != nil && own.Kept == theirs.Kept:
		a.addAlias(old, s.address)
		return nil
	case old != nil:
		old.drop(errSuperseded)
	}
	p := a.newPeer(s.theirs, own.Fresh, s.address)
	p.conn, err = s.connect(ctx, p)
	if err != nil {
		return err
	}
	a.add(p, s.began)
	// This last exchange makes sure that when Link returns, the other end can use the link too.
	// If it fails, the link finds out why by itself.
	s.cut = s.exchangeStatus(nil) != nil
	return nil
}

// connect makes the link's connection. Agents on one host that cannot share memory fall back on the network.
func (s *linkSetup) connect(ctx context.Context, p *peer) (peerConn, error) {
	own := &s.agent.info
	why := errNoTransport
	if own.Host != "" && own.Host == s.theirs.Host {
		conn, err := s.connectLocal(ctx, p)
		if err == nil || ctx.Err() != nil || !errors.As(err, new(*sharedError)) {
			return conn, err
		}
		s.agent.values.Log.Warn("tutti: cannot share memory", "agent", p.address, "error", err)
		why = fmt.Errorf("%w: %w", why, err)
	}
	if own.commonTransports(&s.theirs) == 0 {
		return nil, fmt.Errorf("%w: %w", failure.ErrInvalidUsage, why)
	}
	return s.connectRemote(ctx, p)
}

// sharedError is a failure that both ends know of, so that they can go on to try something else together.
type sharedError struct{ error }

func (e *sharedError) Unwrap() error { return e.error }

// exchangeStatus tells the other end how a step went here, and fails unless it went well at both.
func (s *linkSetup) exchangeStatus(own error) error {
	var told, heard textMessage
	if own != nil {
		told = textMessage(own.Error())
	}
	err := cmp.Or(wire.Write(s.conn, &told), wire.Read(s.conn, &heard))
	switch {
	case err != nil:
		return cmp.Or(own, err)
	case own != nil:
		return &sharedError{own}
	case heard != "":
		return &sharedError{fmt.Errorf("at the peer: %s", heard)}
	}
	return nil
}

// rank returns this end's rank in the link, and so in fault rules: 0 for the agent that asked for it, and 1 for the other.
func (s *linkSetup) rank() int {
	if s.dialed {
		return 0
	}
	return 1
}
