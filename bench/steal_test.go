package main

import (
	"testing"
	"time"
)

func TestStolenTimeIsReadFromTheLineForAllCores(t *testing.T) {
	for stat, want := range map[string]time.Duration{
		"cpu  1 2 3 4 5 6 7 250 9 10\ncpu0 1 2 3 4 5 6 7 100 9 10\n": 2500 * time.Millisecond,
		"": 0,
	} {
		if got := stolenIn(stat); got != want {
			t.Errorf("%q: got %v, want %v", stat, got, want)
		}
	}
}
