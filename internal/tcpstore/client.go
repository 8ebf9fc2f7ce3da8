package tcpstore

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// client is a connection. The server takes no further request from one that has a pending request or is
// congested, so a client that does not read its replies holds up no one else, and cannot make them pile up.
type client struct {
	session
	inbox     []byte
	validated bool
	pending   *request // has been parsed, and will be answered in the next round
	congested bool     // its socket has no room for the rest of its outbox
	closed    bool
}

var errOtherProtocol = errors.New("it does not speak the protocol of TCPStore, or wants TLS, which this store lacks")

// receive handles a client whose socket is ready.
func (s *Server) receive(c *client) {
	if c.congested {
		s.unsent = append(s.unsent, c.fd)
		return
	}
	if c.pending != nil {
		return
	}
	n, err := unix.Read(c.fd, s.buffer)
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
	case err != nil, n == 0:
		s.drop(c)
	default:
		c.inbox = append(c.inbox, s.buffer[:n]...)
		s.advance(c)
	}
}

// advance executes the requests in a client's inbox, up to the first that has a reply. That one becomes pending.
func (s *Server) advance(c *client) {
	for len(c.inbox) > 0 && c.pending == nil {
		err := s.takeRequest(c)
		if errors.Is(err, errIncomplete) {
			return
		}
		if err != nil {
			s.reject(c, err)
			return
		}
	}
	if len(c.inbox) == 0 {
		c.inbox = nil // which frees the memory of a large request
	}
}

func (s *Server) takeRequest(c *client) error {
	if !c.validated && operation(c.inbox[0]) != opValidate {
		return errOtherProtocol
	}
	r, rest, err := parse(c.inbox)
	if errors.Is(err, errIncomplete) && len(c.inbox) > maxMessageSize {
		return fmt.Errorf("a request has over %d bytes", maxMessageSize)
	}
	if err != nil {
		return err
	}
	c.inbox = rest
	switch {
	case !c.validated && r.number != magic:
		return errOtherProtocol
	case !c.validated:
		c.validated = true
	case r.operation.hasReply():
		c.pending = &r
		s.asking = append(s.asking, c)
	default:
		return s.store.execute(&c.session, r)
	}
	return nil
}

// answer executes a client's pending request.
func (s *Server) answer(c *client) {
	if c.closed {
		return
	}
	r := *c.pending
	c.pending = nil
	if err := s.store.execute(&c.session, r); err != nil {
		s.reject(c, err)
		return
	}
	s.unsent = append(s.unsent, c.fd)
}

// sendReplies sends what this round has produced, and takes further requests from the clients that have all their replies.
func (s *Server) sendReplies() {
	for len(s.unsent) > 0 {
		c, open := s.clients[s.unsent[0]]
		s.unsent = s.unsent[1:]
		if !open {
			continue
		}
		if err := s.send(c); err != nil {
			s.drop(c)
		} else if !c.congested {
			s.advance(c)
		}
	}
}

func (s *Server) send(c *client) error {
	for len(c.outbox) > 0 {
		n, err := unix.SendmsgN(c.fd, c.outbox, nil, nil, unix.MSG_NOSIGNAL)
		if errors.Is(err, unix.EAGAIN) {
			c.congested = true
			return s.watch(unix.EPOLL_CTL_MOD, c.fd, unix.EPOLLOUT)
		}
		if err != nil {
			return err
		}
		c.outbox = c.outbox[n:]
	}
	c.outbox = nil
	if !c.congested {
		return nil
	}
	c.congested = false
	return s.watch(unix.EPOLL_CTL_MOD, c.fd, unix.EPOLLIN)
}

func (s *Server) reject(c *client, why error) {
	s.warn(fmt.Errorf("closed a connection: %w", why))
	s.drop(c)
}

func (s *Server) drop(c *client) {
	c.closed = true
	s.store.stopWaiting(&c.session)
	delete(s.clients, c.fd)
	// Closing alone would leave the socket watched while a child that is between fork and exec has a copy of it.
	_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_DEL, c.fd, nil)
	closeDescriptor(c.fd)
}
