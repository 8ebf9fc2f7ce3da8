package reduce

import (
	"testing"
	"time"
)

func TestStoresFollowTheFasterWayAndIgnoreUnequalWork(t *testing.T) {
	var s StorePolicy
	for _, c := range []struct {
		cached, nonTemporal time.Duration
		nonTemporalWork     uint64
		want                bool
	}{{10, 15, 1, false}, {20, 10, 1, true}, {10, 15, 2, true}, {10, 10, 1, false}} {
		bypassed := 0
		for range trialEvery {
			bypasses, timed := s.Choose()
			took, work := c.cached, uint64(1)
			if bypasses {
				bypassed++
				took, work = c.nonTemporal, c.nonTemporalWork
			}
			if timed {
				s.Spent(took, work)
			}
			s.Next()
		}
		if want := map[bool]int{false: trialPortions, true: trialEvery - trialPortions}[c.want]; bypassed != want {
			t.Errorf("%+v: %d portions were non-temporal, want %d", c, bypassed, want)
		}
	}
}
