package wire

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
)

// TLSConn is a connection under TLS 1.3.
// Both ends have the one key pair that is derived from their secret, and trust no other.
type TLSConn struct {
	net.Conn                  // the socket, for its addresses and deadlines
	session  func() *tls.Conn // a function hides the session's keys from whatever prints a TLSConn
	under    *redirectable
}

// redirectable is a socket whose reading and writing can be handed over.
type redirectable struct {
	net.Conn
	stream io.ReadWriter
}

func (c *redirectable) Read(b []byte) (int, error)  { return c.stream.Read(b) }
func (c *redirectable) Write(b []byte) (int, error) { return c.stream.Write(b) }

// StartTLS runs TLS's handshake on a connection that has passed tutti's own.
func StartTLS(conn net.Conn, secret Secret, dialed bool) (*TLSConn, error) {
	seed, err := hkdf.Key(sha256.New, secret.reveal(), nil, "tutti TLS key", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key := ed25519.NewKeyFromSeed(seed)
	certificate, err := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), key.Public(), key)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		// There is no authority to ask. TLS still has the peer sign with the key that it shows.
		InsecureSkipVerify: true, ClientAuth: tls.RequireAnyClientCert,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !key.Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey) {
				return ErrUnauthenticated
			}
			return nil
		},
		SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}
	s := &TLSConn{Conn: conn, under: &redirectable{conn, conn}}
	session := tls.Server(s.under, config)
	if dialed {
		session = tls.Client(s.under, config)
	}
	s.session = func() *tls.Conn { return session }
	return s, session.Handshake()
}

func (s *TLSConn) Read(b []byte) (int, error)  { return s.session().Read(b) }
func (s *TLSConn) Write(b []byte) (int, error) { return s.session().Write(b) }

// Close closes the socket, and sends no alert: the session may live on, and every protocol here has its own ending.
func (s *TLSConn) Close() error { return s.Conn.Close() }

// Socket returns the connection under the session.
func (s *TLSConn) Socket() net.Conn { return s.Conn }

// MoveTo has the session's records go through another stream from now on.
func (s *TLSConn) MoveTo(stream io.ReadWriter) { s.under.stream = stream }
