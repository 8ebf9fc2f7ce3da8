package transport

import (
	"time"

	"golang.org/x/sys/unix"
)

// Anyone arms a Doorbell for news from any rank.
const Anyone = -1

// Doorbell wakes a sleeping rank. The sleeper arms it, looks once more for work,
// and then sleeps; a waker publishes its work and then rings. So one of the two
// always sees the other.
type Doorbell interface {
	// Arm announces a sleep that only news from one rank of the host, or Anyone, should end.
	Arm(from int)

	// Sleep waits for at most limit until the doorbell rings or one of sockets is ready.
	Sleep(limit time.Duration, sockets []unix.PollFd)

	// Disarm ends what Arm began.
	Disarm()

	// Ring wakes the owner, whatever it sleeps for. Any goroutine may call it.
	Ring()
}
