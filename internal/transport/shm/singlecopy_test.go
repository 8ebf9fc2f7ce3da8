package shm

import (
	"bytes"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/internal/wire"
)

func sevens(size int) []byte { return bytes.Repeat([]byte{7}, size) }

// openRendezvous returns two ends, between which a rendezvous is open.
func openRendezvous(t *testing.T, size int) (from, to *Conn, payload []byte) {
	memory := make([]byte, Size(2))
	from, to, payload = View(memory, 2, 0, nil).Conn(1), View(memory, 2, 1, nil).Conn(0), sevens(size)
	from.EnableSingleCopy()
	if !from.Send(new(wire.Header), payload) {
		t.Fatal("the descriptor was not sent")
	}
	if _, peeked := to.Peek(); peeked != size {
		t.Fatalf("the frame has %d bytes", peeked)
	}
	return from, to, payload
}

func mustRead(t *testing.T, c *Conn, size int) {
	t.Helper()
	got := make([]byte, size)
	if _, done := c.Read(got); !done || !bytes.Equal(got, sevens(size)) {
		t.Fatalf("done is %v, and the first byte %d", done, got[0])
	}
}

func needSingleCopy(t *testing.T) {
	if _, _, errno := unix.Syscall6(unix.SYS_PROCESS_VM_READV, uintptr(unix.Getpid()), 0, 0, 0, 0, 0); errno == unix.ENOSYS {
		t.Skip("an emulator has no process_vm_readv")
	} else if errno != 0 {
		need.Skip(t, "process_vm_readv")
	}
}

func TestAPayloadIsReadWithoutItsSenderAndOnlyThenReleased(t *testing.T) {
	needSingleCopy(t)
	from, to, _ := openRendezvous(t, maxSingleCopy)
	from.exposedAt = time.Time{}
	if from.Flush() != 0 {
		t.Fatal("it was released unread")
	}
	mustRead(t, to, maxSingleCopy)
	if from.Flush() != 1 {
		t.Error("it was not released")
	}
}

func TestARevokedPayloadIsNeverRead(t *testing.T) {
	from, to, payload := openRendezvous(t, minSingleCopy)
	from.Revoke()
	clear(payload)
	for range 2 {
		if _, done := to.Read(make([]byte, minSingleCopy)); done {
			t.Fatal("a buffer was read after its owner had taken it back")
		}
	}
}

func TestAPayloadThatFitsTheRingNeedsNoReader(t *testing.T) {
	from, to, payload := openRendezvous(t, 100<<10)
	from.exposedAt = time.Time{}
	if from.Flush() != 1 {
		t.Fatal("it was not released")
	}
	clear(payload)
	mustRead(t, to, len(payload))
	if from.cookie.Load() == 0 {
		t.Error("the sender has given up single copy")
	}
}

func TestPiecesThatCrossAReadAreDropped(t *testing.T) {
	needSingleCopy(t)
	from, to, _ := openRendezvous(t, minSingleCopy)
	mustRead(t, to, minSingleCopy)
	from.inFragments = true // as if it had looked just before
	if from.Flush() != 1 || !from.Send(new(wire.Header), sevens(3)) {
		t.Fatal("the rendezvous is still open")
	}
	if _, size := to.Peek(); size != 3 {
		t.Fatalf("the next frame has %d bytes", size)
	}
}

func TestMemoryThatCannotBeReadComesInPieces(t *testing.T) {
	from, to, _ := openRendezvous(t, maxSingleCopy)
	to.incoming.data = 8
	got := make([]byte, maxSingleCopy)
	for done, turns := false, 0; !done && turns < 1000; turns++ {
		_, done = to.Read(got)
		from.Flush()
	}
	if !bytes.Equal(got, sevens(maxSingleCopy)) || from.Flush() != 1 || from.cookie.Load() != 0 {
		t.Error("the payload is wrong, or the sender would try single copy again")
	}
}
