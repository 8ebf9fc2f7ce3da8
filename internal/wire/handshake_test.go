package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"
)

var (
	jobSecret = Key([]byte("a secret of 24 bytes ...")).Secret()
	jobRoute  = Route{Token: 1 << 60, Epoch: 3, Purpose: Link, Rank: 5}
)

func secretOf(route Route) (Secret, bool) {
	if route != jobRoute {
		return Secret{}, false
	}
	return jobSecret, true
}

type stream struct {
	io.Reader
	io.Writer
}

func playing(said []byte) stream { return stream{bytes.NewReader(said), io.Discard} }

// meeting is how a handshake went at both ends.
type meeting struct {
	hello                    Hello
	answered                 Incarnation
	dialErr, acceptErr       error
	dialerSaid, acceptorSaid bytes.Buffer
}

func meet(secret Secret, route Route) *meeting {
	m, done := new(meeting), make(chan struct{})
	dialer, acceptor := net.Pipe()
	_ = dialer.SetDeadline(time.Now().Add(30 * time.Second))
	go func() {
		defer close(done)
		defer acceptor.Close()
		m.hello, m.acceptErr = Admit(stream{acceptor, io.MultiWriter(&m.acceptorSaid, acceptor)}, secretOf)
	}()
	m.answered, m.dialErr = Introduce(stream{dialer, io.MultiWriter(&m.dialerSaid, dialer)}, secret, route, 9)
	_ = dialer.Close()
	<-done
	return m
}

func TestMembersMeetWithoutSendingTheSecret(t *testing.T) {
	m := meet(jobSecret, jobRoute)
	if m.dialErr != nil || m.acceptErr != nil || m.answered != Self || m.hello != (Hello{To: jobRoute, From: 9, Incarnation: Self}) {
		t.Fatalf("the dialer got %v, %v; the acceptor got %+v, %v", m.answered, m.dialErr, m.hello, m.acceptErr)
	}
	for part := range slices.Chunk(jobSecret.reveal(), 6) {
		if bytes.Contains(m.dialerSaid.Bytes(), part) || bytes.Contains(m.acceptorSaid.Bytes(), part) {
			t.Errorf("%q of the secret is on the wire", part)
		}
	}
}

func TestOutsiderIsRefusedAndGetsNoProof(t *testing.T) {
	otherEpoch := jobRoute
	otherEpoch.Epoch++
	for name, m := range map[string]*meeting{
		"wrong secret":             meet(Key{1}.Secret(), jobRoute),
		"other epoch":              meet(jobSecret, otherEpoch),
		"unknown route, no secret": meet(Secret{}, Route{}),
	} {
		if !errors.Is(m.dialErr, ErrUnauthenticated) || !errors.Is(m.acceptErr, ErrUnauthenticated) {
			t.Errorf("%s: the dialer got %v, and the acceptor %v", name, m.dialErr, m.acceptErr)
		}
		if afterGreeting := m.acceptorSaid.Bytes()[24:]; !bytes.Equal(afterGreeting, make([]byte, 8)) {
			t.Errorf("%s: the acceptor said %x", name, afterGreeting)
		}
	}
}

func TestRecordedOrForeignWordsOpenNeitherEnd(t *testing.T) {
	m := meet(jobSecret, jobRoute)
	for end, test := range map[string]struct {
		recorded []byte
		hear     func(said []byte) error
	}{
		"acceptor": {m.dialerSaid.Bytes(), func(said []byte) error { _, err := Admit(playing(said), secretOf); return err }},
		"dialer":   {m.acceptorSaid.Bytes(), func(said []byte) error { _, err := Introduce(playing(said), jobSecret, jobRoute, 9); return err }},
	} {
		newer := bytes.Clone(test.recorded)
		newer[len(magic)]++
		for name, c := range map[string]struct {
			said []byte
			want error
		}{
			"a replay":        {test.recorded, ErrUnauthenticated},
			"HTTP":            {[]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), ErrUnauthenticated},
			"another version": {newer, IncompatibleError{Theirs: Version + 1}},
		} {
			if err := test.hear(c.said); !errors.Is(err, c.want) {
				t.Errorf("the %s answered %s with %v, want %v", end, name, err, c.want)
			}
		}
		for n := range test.recorded {
			if test.hear(test.recorded[:n]) == nil {
				t.Errorf("the %s was content with %d bytes", end, n)
			}
		}
	}
}

func FuzzNoBytesGetThroughTheHandshake(f *testing.F) {
	f.Add(slices.Concat(magic[:], binary.LittleEndian.AppendUint16(nil, Version), bytes.Repeat([]byte{1}, 120)))
	f.Fuzz(func(t *testing.T, data []byte) {
		outsider := func() io.ReadWriter {
			return bufio.NewReadWriter(bufio.NewReader(bytes.NewReader(data)), bufio.NewWriter(io.Discard))
		}
		_, admitted := Admit(outsider(), func(Route) (Secret, bool) { return jobSecret, true })
		if _, introduced := Introduce(outsider(), jobSecret, Route{}, 0); admitted == nil || introduced == nil {
			t.Error("they did")
		}
	})
}
