//go:build race

package sys

import "sync/atomic"

var raceOrder atomic.Uint32

// RaceRelease and RaceAcquire show the race detector that a frame orders its sender before its receiver, if both
// are in this process. It sees neither mapped memory nor raw system calls. Without it they do nothing.
func RaceRelease() { raceOrder.Add(1) }

// RaceAcquire is the other half of RaceRelease.
func RaceAcquire() { raceOrder.Load() }
