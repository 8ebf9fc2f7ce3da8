//go:build !race

package sys

// RaceRelease does nothing without the race detector.
func RaceRelease() {}

// RaceAcquire does nothing without the race detector.
func RaceAcquire() {}
