package tcpstore

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const hangLimit = time.Minute

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// encode lays out parts of a request or reply. An int takes 64 bits, and a []byte goes as it is.
func encode(parts ...any) []byte {
	var o outbox
	for _, part := range parts {
		switch part := part.(type) {
		case operation:
			o.putByte(byte(part))
		case byte:
			o.putByte(part)
		case uint32:
			o.putUint32(part)
		case int:
			o.putInt64(int64(part))
		case string:
			o.putString([]byte(part))
		case []byte:
			o = append(o, part...)
		}
	}
	return o
}

type testServer struct {
	*Server
	t        *testing.T
	warnings chan string
}

func start(t *testing.T) *testServer {
	return startAdmitting(t, func(uid int) bool { return uid == os.Geteuid() })
}

func startAdmitting(t *testing.T, admit func(int) bool) *testServer {
	warnings := make(chan string, maxWarnings)
	server, err := Listen(Config{Admit: admit, Warn: func(err error) { warnings <- err.Error() }})
	check(t, err)
	t.Cleanup(server.Close)
	return &testServer{server, t, warnings}
}

// warnsOf waits for a warning that has some text.
func (s *testServer) warnsOf(text string) {
	s.t.Helper()
	var others []string
	for {
		select {
		case warning := <-s.warnings:
			if strings.Contains(warning, text) {
				return
			}
			others = append(others, warning)
		case <-time.After(hangLimit):
			s.t.Fatalf("got the warnings %q, want %q", others, text)
		}
	}
}

type testClient struct {
	net.Conn
	t *testing.T
}

func (s *testServer) dial() testClient {
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", s.Port()))
	check(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	check(s.t, conn.SetDeadline(time.Now().Add(hangLimit)))
	return testClient{conn, s.t}
}

func (s *testServer) connect() testClient { return s.dial().send(opValidate, uint32(magic)).quiet() }

func (c testClient) send(parts ...any) testClient {
	c.t.Helper()
	_, err := c.Write(encode(parts...))
	check(c.t, err)
	return c
}

func (c testClient) gets(parts ...any) testClient {
	c.t.Helper()
	want := encode(parts...)
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	if err != nil || !bytes.Equal(got, want) {
		c.t.Fatalf("got %.100q and %v, want %.100q", got, err, want)
	}
	return c
}

// quiet checks that the server has executed all of the client's requests, and has sent no reply that is unread.
func (c testClient) quiet() testClient {
	c.t.Helper()
	const nonce = uint32(0xA1B2C3D4)
	return c.send(opPing, nonce).gets(nonce)
}

func (c testClient) isClosed() {
	c.t.Helper()
	if n, err := c.Read(make([]byte, 1)); !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) {
		c.t.Fatalf("read %d bytes and %v, want the end of the connection", n, err)
	}
}

func TestAWaitEndsOnceEachOfItsKeysHasBeenWritten(t *testing.T) {
	s := start(t)
	waiter, writer := s.connect(), s.connect()
	waiter.send(opWait, 5, "set", "added", "appended", "set", "swapped").quiet()
	writer.send(opSet, "set", "1", opDelete, "set").gets(1)
	writer.send(opAppend, "appended", "2", opAdd, "added", 3).gets(3)
	writer.send(opCompareSet, "swapped", "wrong", "4").gets("wrong")
	waiter.quiet()
	writer.send(opCompareSet, "swapped", "", "4").gets("4")
	waiter.gets(waitOver).quiet()
}

func TestACancelledWaitGetsNoOtherReply(t *testing.T) {
	s := start(t)
	waiter := s.connect().send(opWait, 1, "key", opCancelWait).gets(waitCancelled)
	s.connect().send(opSet, "key", "value").quiet()
	waiter.quiet()
}

func TestAPushWakesOneWaiterInOrderOfArrival(t *testing.T) {
	s := start(t)
	gone := s.connect().send(opWait, 1, "queue").quiet()
	first := s.connect().send(opWait, 1, "queue").quiet()
	second := s.connect().send(opWait, 1, "queue").quiet()
	check(t, gone.Close())
	pusher := s.connect().send(opQueuePush, "queue", "a")
	first.gets(waitOver).send(opQueuePop, "queue").gets(1, "a")
	second.quiet()
	pusher.send(opQueuePush, "queue", "b")
	second.gets(waitOver).send(opQueuePop, "queue", opQueuePop, "queue").gets(1, "b", 0)
	first.quiet()
}

func TestABarrierOpensForAllAtTheLastArrival(t *testing.T) {
	s := start(t)
	first := s.connect().send(opBarrier, "key", 3).quiet()
	second := s.connect().send(opBarrier, "key", 3).quiet()
	first.quiet()
	s.connect().send(opBarrier, "key", 3).gets(waitOver)
	first.gets(waitOver)
	second.gets(waitOver)
}

func TestAWriteWithNoReplyIsSeenByTheNextRequestOfAnotherClient(t *testing.T) {
	s := start(t)
	writer, reader := s.connect(), s.connect()
	for i := range 2000 {
		value := fmt.Sprint(i)
		reader.send(opSet, "other", "this makes the reader's socket ready before the writer's")
		writer.send(opSet, "key", value)
		reader.send(opGet, "key").gets(value)
	}
}

func TestAValueOutlivesItsWriter(t *testing.T) {
	s := start(t)
	check(t, s.connect().send(opSet, "key", "value").Close())
	s.connect().send(opWait, 1, "key").gets(waitOver).send(opGet, "key").gets("value")
}

func TestAClientThatStallsHoldsUpNoOther(t *testing.T) {
	s := start(t)
	large := strings.Repeat("01234567", maxValueSize/8)
	slowReader := s.connect().send(opSet, "large", large, opMultiGet, 3, "large", "large", "large", opNumKeys)
	slowReader.gets(len(large))
	slowWriter, other := s.connect(), s.connect()
	for _, b := range encode(opAdd, "counter", 7) {
		other.quiet()
		slowWriter.send(b)
	}
	slowWriter.gets(7)
	slowReader.gets([]byte(large), large, large, 2).quiet()
}

func TestEachInitialisationOfGlooHasItsOwnAddresses(t *testing.T) {
	const zero, one = "/default_pg/0//cpu//0/0", "/default_pg/0//cpu//0/1"
	s := start(t)
	s.connect().send(opSet, zero, "old 0").quiet()
	late := s.connect().send(opSet, one, "old 1").quiet()
	early := s.connect().send(opSet, zero, "new 0", opWait, 1, one).quiet()
	late.send(opGet, zero).gets("old 0")
	late.send(opSet, one, "new 1", opGet, zero).gets("new 0")
	early.gets(waitOver).send(opGet, one).gets("new 1")
}

func TestABadRequestClosesItsConnectionAndSaysWhy(t *testing.T) {
	opening := encode(opValidate, uint32(magic))
	tooLarge := encode(opening, opSet, "", strings.Repeat("x", maxValueSize), opMultiGet, 129, make([]byte, 129*8))
	for want, sent := range map[string][]byte{
		"does not speak the protocol":                     []byte("GET / HTTP/1.0\r\n\r\n"),
		"protocol of TCPStore":                            encode(opValidate, uint32(magic+1)),
		"opened twice":                                    encode(opening, opening),
		"request type 19 is unknown":                      encode(opening, opBarrier+1),
		"8193 bytes for a key, and the limit is 8192":     encode(opening, opGet, maxKeySize+1),
		"claims 18446744073709551615 bytes for a value":   encode(opening, opSet, "key", -1),
		"131073 keys":                                     encode(opening, opWait, maxKeys+1),
		`adds to the key "key", whose value is not a num`: encode(opening, opSet, "key", "text", opAdd, "key", 1),
		"a reply would have":                              tooLarge,
	} {
		t.Run(want, func(t *testing.T) {
			s := start(t)
			other := s.connect()
			s.dial().send(sent).isClosed()
			s.warnsOf(want)
			other.quiet()
		})
	}
}

func TestAUserWhoIsNotAdmittedIsRefused(t *testing.T) {
	s := startAdmitting(t, func(int) bool { return false })
	if s.noOwners != nil { // as under qemu-user
		s.connect()
		s.warnsOf("every user of this machine can connect")
		return
	}
	s.dial().isClosed()
	s.warnsOf(fmt.Sprint("refused a connection of user ", os.Geteuid()))
}

// The kernel shows a closed socket as root's, so a client could otherwise send its requests, close, and be admitted.
func TestASocketThatWasClosedHasNoOwner(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	check(t, err)
	end := func(a net.Addr) *unix.SockaddrInet4 {
		return &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: a.(*net.TCPAddr).Port}
	}
	local, remote := end(conn.LocalAddr()), end(conn.RemoteAddr())
	check(t, conn.Close())
	if uid, err := owner(local, remote); err == nil {
		t.Errorf("a closed socket belongs to user %d", uid)
	}
	if uid, err := owner(remote, &unix.SockaddrInet4{Addr: local.Addr, Port: 1}); err == nil {
		t.Errorf("a listener of user %d was taken for a connection", uid)
	}
}

func FuzzRequests(f *testing.F) {
	f.Add(encode(opMultiSet, 2, "a", "1", "b", "", opAdd, "a", 1, opCompareSet, "b", "", "2", opMultiGet, 2, "a", "b", opListKeys))
	f.Add(encode(opWait, 2, "q", "q", opQueuePush, "q", "1", opQueuePop, "q", opBarrier, "b", 2, opCancelWait, opPing, uint32(1)))
	f.Fuzz(func(t *testing.T, input []byte) {
		s := newStore(func(*session) {})
		from := &session{generations: map[string]int{}}
		for {
			r, rest, err := parse(input)
			if err != nil {
				break
			}
			if _, _, err := parse(input[:len(input)-len(rest)-1]); !errors.Is(err, errIncomplete) {
				t.Fatalf("a request without its last byte gives %v", err)
			}
			input = rest
			_ = s.execute(from, r)
		}
		s.stopWaiting(from)
		if len(s.waiters) > 0 {
			t.Errorf("a client that has left still waits for %v", s.waiters)
		}
	})
}
