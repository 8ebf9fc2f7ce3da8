package tcpstore

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// Config holds functions that a server calls on its own goroutine.
type Config struct {
	Admit func(uid int) bool // reports whether a user's processes may connect
	Warn  func(error)        // is told why a connection was refused or closed, which its client cannot be told
}

// Server is a running store.
type Server struct {
	config   Config
	address  *unix.SockaddrInet4
	noOwners error // why the kernel cannot say which user a connection is from, or nil

	listener, epoll int
	stop            int // an eventfd, which Close writes
	stopped         chan struct{}

	// The server's goroutine owns the rest.
	store      *store
	clients    map[int]*client // by descriptor
	asking     []*client       // those that have a pending request
	unsent     []int           // the descriptors of clients that have been given replies in this round
	backlogged bool            // connections may be waiting that could not be accepted
	warned     map[string]bool
	events     []unix.EpollEvent
	buffer     []byte
}

const (
	// readSize is the most that is read from one client in a round.
	readSize = 1 << 20
	// maxWarnings keeps other users' connections from filling the job's output.
	maxWarnings = 32
)

// Listen starts a server on a free port of 127.0.0.1.
func Listen(config Config) (*Server, error) {
	s := &Server{
		config: config, listener: -1, epoll: -1, stop: -1, stopped: make(chan struct{}),
		clients: map[int]*client{}, warned: map[string]bool{}, buffer: make([]byte, readSize),
	}
	s.store = newStore(func(to *session) { s.unsent = append(s.unsent, to.fd) })
	if err := s.open(); err != nil {
		s.closeDescriptors()
		return nil, err
	}
	go s.serve()
	return s, nil
}

func (s *Server) open() (err error) {
	s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	s.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return err
	}
	if err := s.watch(unix.EPOLL_CTL_ADD, s.stop, unix.EPOLLIN); err != nil {
		return err
	}
	return s.listen()
}

// Port returns the port on which the server listens.
func (s *Server) Port() int { return s.address.Port }

// Close ends the server and its connections. It must be called only once.
func (s *Server) Close() {
	_, _ = unix.Write(s.stop, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // cannot fail
	<-s.stopped
	s.closeDescriptors()
}

func (s *Server) closeDescriptors() {
	for fd := range s.clients {
		closeDescriptor(fd)
	}
	closeDescriptor(s.listener)
	closeDescriptor(s.stop)
	closeDescriptor(s.epoll)
}

func closeDescriptor(fd int) { _ = unix.Close(fd) }

func (s *Server) watch(change, fd int, events uint32) error {
	return unix.EpollCtl(s.epoll, change, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// serve runs in rounds, and answers a request in the round after the one that read it.
//
// A set has no reply, yet programs rely on it: one rank sets a key, all pass a barrier of their own, and another rank
// checks the key. That set reached its socket before the check did. So the round between reading the check and
// answering it finds the set, if no earlier one did. A goroutine for each connection could not keep that order.
func (s *Server) serve() {
	defer close(s.stopped)
	for {
		due := s.asking
		s.asking = nil
		events, err := s.poll(len(due) == 0)
		if err != nil {
			s.warn(fmt.Errorf("stopped: %w", err))
			return
		}
		for _, event := range events {
			switch fd := int(event.Fd); fd {
			case s.stop:
				return
			case s.listener:
				s.backlogged = true
			default:
				s.receive(s.clients[fd])
			}
		}
		for _, c := range due {
			s.answer(c)
		}
		s.sendReplies()
		if s.backlogged {
			s.accept()
		}
	}
}

// poll returns an event for every descriptor that is ready.
func (s *Server) poll(block bool) ([]unix.EpollEvent, error) {
	timeout := 0
	if block {
		timeout = -1
	}
	watched := len(s.clients) + 2
	s.events = slices.Grow(s.events[:0], watched)[:watched]
	for {
		n, err := unix.EpollWait(s.epoll, s.events, timeout)
		if !errors.Is(err, unix.EINTR) {
			return s.events[:max(n, 0)], err
		}
	}
}

// warn reports each trouble once, since a client that is refused tries again.
func (s *Server) warn(err error) {
	if !s.warned[err.Error()] && len(s.warned) < maxWarnings {
		s.warned[err.Error()] = true
		s.config.Warn(err)
	}
}
