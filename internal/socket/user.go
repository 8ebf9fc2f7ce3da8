package socket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// This file serves processes of the same user on this machine, with no secret: the kernel vouches for the user at either end.
// The sockets are abstract Unix ones, which have a name and no file, and so leave nothing behind.

// ErrOtherUser reports a local socket that another user holds.
var ErrOtherUser = errors.New("it belongs to another user")

// ServeUser hands each connection of this user's at a local name to a handler, and then closes it.
func ServeUser(name string, handler func(net.Conn)) (stop func(), err error) {
	listener, err := Listen("unix", "@"+name)
	if err != nil {
		return nil, err
	}
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			switch conn, err := listener.Accept(); {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				time.Sleep(10 * time.Millisecond) // out of descriptors, most likely
			case checkUser(conn) != nil:
				_ = conn.Close()
			default:
				go func() {
					defer conn.Close()
					handler(conn)
				}()
			}
		}
	}()
	return func() {
		_ = listener.Close()
		<-stopped
	}, nil
}

// DialUser reaches a ServeUser of this user's.
func DialUser(ctx context.Context, name string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", "@"+name)
	if err != nil {
		return nil, brief(err)
	}
	if err := checkUser(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func checkUser(conn net.Conn) error {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	bad := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if bad != nil || err != nil {
		return errors.Join(bad, err)
	}
	if int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("%w, %d", ErrOtherUser, peer.Uid)
	}
	return nil
}
