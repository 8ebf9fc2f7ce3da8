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

// lent returns two ends, between which a loan is open.
func lent(t *testing.T, size int) (from, to *Conn, payload []byte) {
	memory := make([]byte, Size(2))
	from, to, payload = View(memory, 2, 0, nil).Conn(1), View(memory, 2, 1, nil).Conn(0), sevens(size)
	if from.EnableSingleCopy(); !from.Send(new(wire.Header), payload) {
		t.Fatal("the loan was not sent")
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

func needLoans(t *testing.T) {
	if _, _, errno := unix.Syscall6(unix.SYS_PROCESS_VM_READV, uintptr(unix.Getpid()), 0, 0, 0, 0, 0); errno == unix.ENOSYS {
		t.Skip("an emulator has no process_vm_readv")
	} else if errno != 0 {
		need.Skip(t, "process_vm_readv")
	}
}

func TestALoanIsReadWithoutItsSenderAndOnlyThenReleased(t *testing.T) {
	needLoans(t)
	from, to, _ := lent(t, maxLoan)
	if from.since = (time.Time{}); from.Flush() != 0 {
		t.Fatal("it was released unread")
	}
	if mustRead(t, to, maxLoan); from.Flush() != 1 {
		t.Error("it was not released")
	}
}

func TestARecalledLoanIsNeverRead(t *testing.T) {
	from, to, payload := lent(t, minLoan)
	from.Revoke()
	clear(payload)
	for range 2 {
		if _, done := to.Read(make([]byte, minLoan)); done {
			t.Fatal("a buffer was read after its owner had taken it back")
		}
	}
}

func TestALoanThatFitsTheRingNeedsNoReader(t *testing.T) {
	from, to, payload := lent(t, 100<<10)
	if from.since = (time.Time{}); from.Flush() != 1 {
		t.Fatal("it was not released")
	}
	clear(payload)
	if mustRead(t, to, len(payload)); from.pledge.Load() == 0 {
		t.Error("the sender has stopped lending")
	}
}

func TestPiecesThatCrossAReadAreDropped(t *testing.T) {
	needLoans(t)
	from, to, _ := lent(t, minLoan)
	mustRead(t, to, minLoan)
	from.piecemeal = true // as if it had looked just before
	if from.Flush() != 1 || !from.Send(new(wire.Header), sevens(3)) {
		t.Fatal("the loan is still open")
	}
	if _, size := to.Peek(); size != 3 {
		t.Fatalf("the next frame has %d bytes", size)
	}
}

func TestMemoryThatCannotBeReadComesInPieces(t *testing.T) {
	from, to, _ := lent(t, maxLoan)
	to.borrowed.data = 8
	got := make([]byte, maxLoan)
	for done, turns := false, 0; !done && turns < 1000; turns++ {
		_, done = to.Read(got)
		from.Flush()
	}
	if !bytes.Equal(got, sevens(maxLoan)) || from.Flush() != 1 || from.pledge.Load() != 0 {
		t.Error("the payload is wrong, or the sender would lend again")
	}
}
