package shm

import (
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func create(t *testing.T, ranks int, sockets bool) Descriptors {
	d, err := Create(ranks, sockets)
	check(t, err)
	t.Cleanup(d.Close)
	return d
}

func mapAs(t *testing.T, d Descriptors, ranks, self int) *Segment {
	s, err := d.Map(ranks, self)
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

// pass sends d over a Unix socket, to a receiver that expects that many ranks.
func pass(t *testing.T, d Descriptors, ranks int) (Descriptors, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	var ends [2]*net.UnixConn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		conn, err := net.FileConn(file)
		check(t, err)
		check(t, file.Close())
		check(t, conn.SetDeadline(time.Now().Add(testLimit)))
		ends[i] = conn.(*net.UnixConn)
	}
	sent := make(chan error, 1)
	go func() { sent <- errors.Join(d.Send(ends[0]), ends[0].Close()) }()
	got, err := Receive(ends[1], ranks, true)
	check(t, ends[1].Close())
	if sendErr := <-sent; err == nil {
		check(t, sendErr)
	}
	return got, err
}

func TestPassedDescriptorsGiveTheSameSegmentAndDoorbells(t *testing.T) {
	for _, ranks := range []int{2, fdBatch - 1, fdBatch, 2*fdBatch + 5} {
		d := create(t, ranks, true)
		got, err := pass(t, d, ranks)
		check(t, err)
		first, last := mapAs(t, d, ranks, 0), mapAs(t, got, ranks, ranks-1)
		got.Close() // the segment has its own
		last.Doorbell().Arm(0)
		first.Conn(ranks-1).Send(new(wire.Header), []byte("abc"))
		expectWaking(t, last.Doorbell(), nil, "a frame")
		if _, size := last.Conn(0).Peek(); size != 3 {
			t.Errorf("%d ranks: the frame has %d bytes, want 3", ranks, size)
		}
	}
}

func TestSegmentForOtherRanksIsRefusedWithoutALeak(t *testing.T) {
	openFiles := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		check(t, err)
		return len(entries)
	}
	d := create(t, 40, true)
	for _, ranks := range []int{3, 39, 41} {
		if _, err := pass(t, d, ranks); err == nil { // also starts the poller, which keeps descriptors
			t.Errorf("Receive took 40 ranks for %d", ranks)
		}
		before := openFiles()
		_, _ = pass(t, d, ranks)
		if _, err := d.Map(ranks, 0); err == nil {
			t.Errorf("Map took 40 ranks for %d", ranks)
		}
		if after := openFiles(); after != before {
			t.Errorf("%d ranks: open files went from %d to %d", ranks, before, after)
		}
	}
}
