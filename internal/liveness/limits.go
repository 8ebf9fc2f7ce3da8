package liveness

import "time"

// Limits says how long a rank may be silent.
type Limits struct {
	Suspicion  time.Duration // before a warning
	Silence    time.Duration // before it has failed
	Repairable time.Duration // in place of Silence, once the job has shown that it can repair itself
}

// HeartbeatInterval returns the time between heartbeats that suits a silence limit.
// Eight to a limit tolerate a few late ones, and four a second cost an idle process next to nothing.
func HeartbeatInterval(silence time.Duration) time.Duration {
	return min(max(silence/8, time.Millisecond), 250*time.Millisecond)
}

// dialLimit bounds one round of attempts to reach a process. It leaves time for a handshake on oversubscribed
// cores, and ends before the shorter silence limit, so that a failure can list the addresses that were tried.
func (l Limits) dialLimit() time.Duration {
	const longest = 7500 * time.Millisecond
	return min(l.Repairable*3/4, longest)
}

// redialAfter is how long a connection may be quiet before a new one is worth a try.
func (l Limits) redialAfter() time.Duration { return l.Suspicion / 3 }
