package wire

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/tutti-ccl/tutti/internal/secret"
)

// The handshake has three messages of fixed size, so an unauthenticated
// peer cannot make this end allocate:
//
//	acceptor: greeting (magic, version, nonce)
//	dialer:   greeting, Hello, proof
//	acceptor: incarnation, proof
//
// A proof is an HMAC, under the job's secret, of all that came before it. The
// dialer proves itself first, so an outsider that dials gets nothing to guess the secret from.
// If the secret asks for it, TLS follows.

// Key is what a handshake proves. It can be printed, so it is kept only inside a Secret or an ID.
type Key [24]byte

// Secret is what the members of a job share. It cannot be printed.
type Secret struct {
	key secret.Text
	TLS bool // its TCP connections go on under TLS
}

// Secret hides the key.
func (k Key) Secret() Secret { return Secret{key: secret.Of(string(k[:]))} }

// SecretOf returns the secret that a text stands for.
func SecretOf(text string) Secret {
	sum := sha256.Sum256([]byte("tutti job secret\x00" + text))
	return Key(sum[:]).Secret()
}

// IsSet reports whether the secret has a key.
func (s Secret) IsSet() bool { return s.key.IsSet() }

// Equal reports whether two secrets admit the same connections.
func (s Secret) Equal(other Secret) bool {
	return s.TLS == other.TLS && hmac.Equal(s.reveal(), other.reveal())
}

func (s Secret) reveal() []byte { return []byte(s.key.Reveal()) }

// Incarnation tells a process from every other, and from its own restart.
type Incarnation uint64

// Self is this process's incarnation.
var Self = Incarnation(Random() | 1)

// The answers to a dialer that is refused. A process's incarnation is odd, and so is neither.
const (
	refused    Incarnation = 0
	refusedTLS Incarnation = 2
)

// Random returns 64 unpredictable bits.
func Random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // cannot fail
	return binary.LittleEndian.Uint64(b[:])
}

// Purpose says what a connection is for.
type Purpose uint32

// The purposes.
const (
	Rendezvous Purpose = iota + 1
	Monitor
	Link
	Segment
	ChildRendezvous
	Door
	Agent
	Presence
	Status
	Report
	Lifeline
)

// Route names the receiver of a connection, among all that share a port.
type Route struct {
	Token   uint64 // random, new for each rank of each communicator, and known from the ID or the peer table
	Epoch   uint64 // says which child is meant at a ChildRendezvous, and which end owns a Lifeline
	Purpose Purpose
	Rank    int32
}

// Hello is how a dialer introduces itself.
type Hello struct {
	To          Route
	From        int32
	Incarnation Incarnation
	TLS         bool
}

type greeting struct {
	Magic   [6]byte
	Version uint16
	Nonce   [16]byte
}

var magic = [6]byte{0x89, 't', 'u', 't', 't', 'i'}

// ErrUnauthenticated reports that the other end is not who it should be.
var ErrUnauthenticated = errors.New("answered by a process outside this job, or with another secret")

// IncompatibleError reports a peer that speaks another wire version, or differs on TLS. Trying again would not help.
type IncompatibleError struct {
	Theirs uint16
	TLS    bool
}

func (e IncompatibleError) Error() string {
	if e.TLS {
		return "TUTTI_TLS is on at only one end: set it the same everywhere"
	}
	return fmt.Sprintf("it speaks wire version %d and this build speaks %d: run one release on every rank", e.Theirs, Version)
}

// transcript is a handshake in progress.
type transcript struct {
	conn io.ReadWriter
	data []byte // all that either end has sent or queued
	sent int    // how much of that has been exchanged
}

func (t *transcript) queue(v any) { t.data, _ = binary.Append(t.data, binary.LittleEndian, v) }

func (t *transcript) flush() error {
	_, err := t.conn.Write(t.data[t.sent:])
	t.sent = len(t.data)
	return err
}

func (t *transcript) receive(v any) error {
	received := make([]byte, binary.Size(v))
	if _, err := io.ReadFull(t.conn, received); err != nil {
		return err
	}
	t.data = append(t.data, received...)
	t.sent = len(t.data)
	return binary.Read(bytes.NewReader(received), binary.LittleEndian, v)
}

func (t *transcript) greet() {
	g := greeting{Magic: magic, Version: Version}
	_, _ = rand.Read(g.Nonce[:])
	t.queue(g)
}

func (t *transcript) receiveGreeting() error {
	var g greeting
	switch err := t.receive(&g); {
	case err != nil:
		return err
	case g.Magic != magic:
		return ErrUnauthenticated
	case g.Version != Version:
		return IncompatibleError{Theirs: g.Version}
	}
	return nil
}

func (t *transcript) proof(secret Secret) []byte {
	mac := hmac.New(sha256.New, secret.reveal())
	mac.Write(t.data)
	return mac.Sum(nil)
}

func (t *transcript) receiveProof(secret Secret) error {
	want := t.proof(secret)
	var got [sha256.Size]byte
	if err := t.receive(&got); err != nil {
		return err
	}
	if !hmac.Equal(got[:], want) {
		return ErrUnauthenticated
	}
	return nil
}

// Introduce runs the dialer's side of the handshake, and returns who answered.
func Introduce(conn io.ReadWriter, secret Secret, to Route, from int) (Incarnation, error) {
	t := transcript{conn: conn}
	if err := t.receiveGreeting(); err != nil {
		return 0, err
	}
	t.greet()
	t.queue(Hello{To: to, From: int32(from), Incarnation: Self, TLS: secret.TLS})
	t.queue(t.proof(secret))
	if err := t.flush(); err != nil {
		return 0, err
	}
	var answered Incarnation
	if err := t.receive(&answered); err != nil {
		return 0, err
	}
	switch answered {
	case refused:
		return 0, ErrUnauthenticated
	case refusedTLS:
		return 0, IncompatibleError{TLS: true}
	}
	return answered, t.receiveProof(secret)
}

// Admit runs the acceptor's side. secretOf reports false for an unknown route.
func Admit(conn io.ReadWriter, secretOf func(Route) (Secret, bool)) (Hello, error) {
	t := transcript{conn: conn}
	t.greet()
	var hello Hello
	if err := t.flush(); err != nil {
		return hello, err
	}
	if err := t.receiveGreeting(); err != nil {
		return hello, err
	}
	if err := t.receive(&hello); err != nil {
		return hello, err
	}
	secret, known := secretOf(hello.To)
	if err := t.receiveProof(secret); err != nil || !known {
		// Unlike a broken connection, this tells the dialer not to try again.
		t.queue(refused)
		return hello, errors.Join(ErrUnauthenticated, t.flush())
	}
	if hello.TLS != secret.TLS {
		t.queue(refusedTLS)
		return hello, errors.Join(IncompatibleError{TLS: true}, t.flush())
	}
	t.queue(Self)
	t.queue(t.proof(secret))
	return hello, t.flush()
}
