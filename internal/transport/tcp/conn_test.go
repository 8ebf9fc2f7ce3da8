package tcp

import (
	"bytes"
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const patience = 30 * time.Second

// peer is the other end of a Conn, played by the test.
type peer struct {
	*testing.T
	socket net.Conn
}

func open(t *testing.T) (*Conn, peer) {
	p := peer{T: t}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	p.check(err)
	defer listener.Close()
	p.socket, err = net.Dial("tcp", listener.Addr().String())
	p.check(err)
	t.Cleanup(func() { _ = p.socket.Close() })
	p.check(p.socket.SetDeadline(time.Now().Add(patience)))
	accepted, err := listener.Accept()
	p.check(err)
	c := New(0)
	p.check(c.Resume(accepted.(*net.TCPConn), nil, Position{}))
	t.Cleanup(c.Close)
	return c, p
}

func (p peer) check(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func bytesOf(p *prefix) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), prefixSize) }

func frame(p prefix, payload string) []byte { return slices.Concat(bytesOf(&p), []byte(payload)) }

func (p peer) write(frames ...[]byte) {
	p.Helper()
	_, err := p.socket.Write(slices.Concat(frames...))
	p.check(err)
}

func (p peer) expect(number, ack uint64, payload string) {
	p.Helper()
	var got prefix
	_, err := io.ReadFull(p.socket, bytesOf(&got))
	p.check(err)
	body := make([]byte, got.size)
	_, err = io.ReadFull(p.socket, body)
	p.check(err)
	if got.number != number || got.ack != ack || string(body) != payload {
		p.Fatalf("got %+v with %d bytes, want frame %d, acknowledging %d, with %d bytes", got, len(body), number, ack, len(payload))
	}
}

func until(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); runtime.Gosched() {
		if time.Now().After(deadline) {
			t.Fatal("the connection is stuck")
		}
	}
}

// next returns the next payload, or else the error, which it believes as soon as the engine would.
func next(t *testing.T, c *Conn) (payload string, err error) {
	t.Helper()
	var dst []byte
	until(t, func() bool {
		if header, size := c.Peek(); header != nil {
			dst = append(dst, make([]byte, size-len(dst))...)
			if _, done := c.Read(dst); done {
				return true
			}
		}
		err = c.Err()
		return err != nil
	})
	return string(dst), err
}

func expectPayload(t *testing.T, c *Conn, want string) {
	t.Helper()
	if got, err := next(t, c); got != want || err != nil {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func TestFramesAreNumberedAndAcknowledged(t *testing.T) {
	c, p := open(t)
	c.Send(new(wire.Header), []byte("one"))
	c.Flush()
	p.expect(1, 0, "one")

	p.write(frame(prefix{number: 1, ack: 1, size: 1}, "a"))
	expectPayload(t, c, "a")
	c.Flush() // has no reason to write: this acknowledgement can wait for a ride
	c.Send(new(wire.Header), []byte("two"))
	c.Flush()
	p.expect(2, 1, "two")

	p.write(frame(prefix{number: 2, ack: 2, size: 1, flags: ackNow}, "b"))
	expectPayload(t, c, "b")
	c.Flush()
	p.expect(0, 2, "")
}

func TestLargeFrameIsHeldUntilAcknowledged(t *testing.T) {
	c, p := open(t)
	large := bytes.Repeat([]byte("x"), minReplay/4+1)
	c.Send(new(wire.Header), []byte("small"))
	c.Send(new(wire.Header), large)
	c.Flush()
	p.expect(1, 0, "small")
	p.expect(2, 0, string(large))

	p.write(frame(prefix{number: 1, ack: 1}, ""))
	expectPayload(t, c, "")
	if released := c.Flush(); released != 1 {
		t.Fatalf("%d frames are released, want only the small one", released)
	}
	p.write(frame(prefix{ack: 2}, ""))
	until(t, func() bool { c.Peek(); return c.Flush() == 2 })
}

func TestDrainWaitsForThePeersAcknowledgement(t *testing.T) {
	c, p := open(t)
	c.Send(new(wire.Header), []byte("last"))
	c.Drain()
	p.expect(1, 0, "last")
	p.expect(2, 0, "")
	c.Peek()
	if c.Drain() {
		t.Fatal("drained with nothing acknowledged")
	}
	p.write(frame(prefix{ack: 2}, ""))
	until(t, func() bool { c.Peek(); return c.Drain() })
}

func TestFrameThatComesByteByByteIsPutTogether(t *testing.T) {
	c, p := open(t)
	whole, dst, done := frame(prefix{number: 1, size: 5}, "hello"), make([]byte, 5), false
	for i := range whole {
		if done {
			t.Fatalf("done after %d of %d bytes", i, len(whole))
		}
		p.write(whole[i : i+1])
		fd, events := c.Interest()
		ready := func() bool { n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, 0); return n > 0 }
		until(t, ready)
		until(t, func() bool {
			if header, _ := c.Peek(); header != nil {
				_, done = c.Read(dst)
			}
			return !ready()
		})
	}
	if !done || string(dst) != "hello" {
		t.Fatalf("got %q, done %v", dst, done)
	}
}

func TestBadPrefixBreaksTheConnectionAfterWhatCameBefore(t *testing.T) {
	for name, test := range map[string]struct {
		bad  prefix
		want string
	}{
		"skipped number":        {prefix{number: 3}, "frame 3 came after frame 1"},
		"repeated number":       {prefix{number: 1}, "frame 1 came after frame 1"},
		"size just too large":   {prefix{number: 2, size: transport.MaxStreamPayload + 1}, "claims 4194305 bytes"},
		"huge size":             {prefix{number: 2, size: 1<<32 - 1}, "claims 4294967295 bytes"},
		"bare with a payload":   {prefix{size: 1}, "claims 1 bytes"},
		"fence with a payload":  {prefix{number: 2, size: 1, flags: fence}, "claims 1 bytes"},
		"bogus acknowledgement": {prefix{ack: 1}, "only 0 were sent"},
		"huge acknowledgement":  {prefix{number: 2, ack: 1<<64 - 1}, "only 0 were sent"},
	} {
		t.Run(name, func(t *testing.T) {
			c, p := open(t)
			p.write(frame(prefix{number: 1, size: 2}, "ok"), frame(test.bad, ""), frame(prefix{number: 2}, ""))
			expectPayload(t, c, "ok")
			for range 2 {
				if _, err := next(t, c); err == nil || !strings.Contains(err.Error(), test.want) {
					t.Fatalf("got %v, want %q", err, test.want)
				}
			}
			if c.Send(new(wire.Header), nil) || c.Flush() != 0 || c.Drain() {
				t.Error("a broken connection still sends")
			}
		})
	}
}

func TestPeersCloseIsReportedAfterAllItsData(t *testing.T) {
	for name, tail := range map[string][]byte{
		"between frames": nil,
		"in a prefix":    frame(prefix{number: 301}, "")[:10],
		"in a payload":   frame(prefix{number: 301, size: 9}, "cut"),
	} {
		t.Run(name, func(t *testing.T) {
			c, p := open(t)
			for i := range uint64(300) { // more than one read takes
				p.write(frame(prefix{number: i + 1, size: 4}, "data"))
			}
			p.write(tail)
			p.check(p.socket.Close())
			for range 300 {
				expectPayload(t, c, "data")
			}
			if _, err := next(t, c); !errors.Is(err, errClosedByPeer) {
				t.Fatalf("got %v, want %v", err, errClosedByPeer)
			}
		})
	}
}

func TestFailedWriteDoesNotHideThePeersLastFrame(t *testing.T) {
	c, p := open(t)
	p.write(frame(prefix{number: 1, size: 3}, "bye"))
	p.check(p.socket.Close())
	until(t, func() bool { c.Send(new(wire.Header), nil); c.Flush(); return c.out.broken })
	if _, events := c.Interest(); events&unix.POLLOUT != 0 {
		t.Error("it still waits to write, so its rank would never sleep")
	}
	expectPayload(t, c, "bye")
	if _, err := next(t, c); err == nil {
		t.Error("the close was not reported")
	}
}

// recorded is a stream that has some bytes, and takes any.
type recorded struct {
	transport.Stream
	rest []byte
}

func (r *recorded) Err() error { return io.EOF }

func (r *recorded) Read(parts [][]byte) (n int) {
	for _, part := range parts {
		taken := copy(part, r.rest)
		n, r.rest = n+taken, r.rest[taken:]
	}
	return n
}

func FuzzFrames(f *testing.F) {
	f.Add(slices.Concat(frame(prefix{number: 1, size: 3}, "abc"), frame(prefix{flags: ackNow}, ""), frame(prefix{number: 2, flags: fence}, ""), frame(prefix{number: 3, size: 9}, "cut")))
	room := make([]byte, MaxPayload)
	f.Fuzz(func(t *testing.T, data []byte) {
		c, taken := New(0), 0
		c.stream = &recorded{rest: data}
		c.err = nil
		for c.Err() == nil {
			if header, size := c.Peek(); header != nil {
				n, _ := c.Read(room[:size])
				taken += n
			}
		}
		if taken > len(data) {
			t.Errorf("%d bytes came of %d", taken, len(data))
		}
	})
}
