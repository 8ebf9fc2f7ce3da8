// Package liveness tells whether other processes are alive.
package liveness

import "time"

// Limits says how long a rank may be silent.
type Limits struct {
	Suspicion  time.Duration // before a warning
	Silence    time.Duration // before it has failed
	Repairable time.Duration // in place of Silence, once the job has shown that it can repair itself
}

// HeartbeatInterval returns the time between heartbeats that suits a silence limit.
func HeartbeatInterval(silence time.Duration) time.Duration {
	return min(max(silence/8, time.Millisecond), 250*time.Millisecond)
}
