package progress

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
)

// Wakeups says what ends a sleep, apart from the doorbell.
type Wakeups struct {
	Limit   time.Duration
	Sockets []unix.PollFd
}

// Sleep sleeps on a doorbell without losing a wake-up, and reports whether it slept.
//
// It arms the doorbell for news from one rank of the host, or from [transport.Anyone], and then calls lastLook.
// That must look at every source of work, the mailbox included, because whatever came before the doorbell was
// armed has rung nothing. It returns false if it found any.
func Sleep(doorbell transport.Doorbell, from int, lastLook func() (wakeups Wakeups, idle bool)) (slept bool) {
	doorbell.Arm(from)
	wakeups, idle := lastLook()
	if idle {
		doorbell.Sleep(wakeups.Limit, wakeups.Sockets)
	}
	doorbell.Disarm()
	return idle
}
