package socket

import (
	"net"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// startTLS puts a TCP connection under TLS if its secret asks for that. A Unix socket never leaves the machine, and stays plain.
func startTLS(conn net.Conn, secret wire.Secret, dialed bool) (net.Conn, error) {
	if _, local := conn.(*net.UnixConn); local || !secret.TLS {
		return conn, nil
	}
	encrypted, err := wire.StartTLS(conn, secret, dialed)
	if err != nil {
		return conn, err
	}
	return encrypted, nil
}

// TCPConnOf returns the TCP socket under a connection that [Dial] or a [Port] has made, with or without TLS.
// It returns nil for any other kind of connection.
func TCPConnOf(conn net.Conn) *net.TCPConn {
	if encrypted, ok := conn.(*wire.TLSConn); ok {
		conn = encrypted.Socket()
	}
	socket, _ := conn.(*net.TCPConn)
	return socket
}
