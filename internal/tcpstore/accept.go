package tcpstore

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// listen opens the server's port, and learns whether the kernel will say who connects to it.
func (s *Server) listen() (err error) {
	s.listener, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	if err := unix.Bind(s.listener, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err != nil {
		return err
	}
	// All ranks connect at once. The kernel lowers this backlog to its own limit.
	if err := unix.Listen(s.listener, 1<<16-1); err != nil {
		return err
	}
	bound, err := unix.Getsockname(s.listener)
	if err != nil {
		return err
	}
	s.address = bound.(*unix.SockaddrInet4)
	_, s.noOwners = owner(s.address, &unix.SockaddrInet4{})
	// The listener is edge-triggered, so that a connection which cannot be accepted does not make the server spin.
	return s.watch(unix.EPOLL_CTL_ADD, s.listener, unix.EPOLLIN|unix.EPOLLET)
}

// accept takes every connection that is waiting.
func (s *Server) accept() {
	for {
		fd, peer, err := unix.Accept4(s.listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		switch {
		case errors.Is(err, unix.EAGAIN):
			s.backlogged = false
			return
		case errors.Is(err, unix.ECONNABORTED), errors.Is(err, unix.EINTR):
		case err != nil:
			s.backlogged = true
			s.warn(fmt.Errorf("cannot accept a connection: %w", err))
			return
		case s.admits(peer.(*unix.SockaddrInet4)):
			s.add(fd)
		default:
			closeDescriptor(fd)
		}
	}
}

func (s *Server) admits(peer *unix.SockaddrInet4) bool {
	if s.noOwners != nil {
		s.warn(fmt.Errorf("every user of this machine can connect, since the kernel does not say whose a connection is: %w", s.noOwners))
		return true
	}
	uid, err := owner(peer, s.address)
	switch {
	case errors.Is(err, errNoOwner): // the client has gone already
	case err != nil:
		s.warn(fmt.Errorf("refused a connection whose user is unknown: %w", err))
	case !s.config.Admit(uid):
		s.warn(fmt.Errorf("refused a connection of user %d, who has no part in this job", uid))
	default:
		return true
	}
	return false
}

func (s *Server) add(fd int) {
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // without it, replies are only slower
	if err := s.watch(unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN); err != nil {
		s.warn(fmt.Errorf("cannot accept a connection: %w", err))
		closeDescriptor(fd)
		return
	}
	s.clients[fd] = &client{session: session{fd: fd, generations: map[string]int{}}}
}
