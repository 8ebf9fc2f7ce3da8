package reduce

import (
	"testing"
	"time"
)

func TestStoresFollowTheFasterWayAndIgnoreUnequalWork(t *testing.T) {
	var s Stores
	for _, c := range []struct {
		cached, streamed time.Duration
		streamedWork     uint64
		want             bool
	}{{10, 15, 1, false}, {20, 10, 1, true}, {10, 15, 2, true}, {10, 10, 1, false}} {
		streams := 0
		for range trialEvery {
			stream, timed := s.Choose()
			took, work := c.cached, uint64(1)
			if stream {
				streams, took, work = streams+1, c.streamed, c.streamedWork
			}
			if timed {
				s.Spent(took, work)
			}
			s.Next()
		}
		if want := map[bool]int{false: trialPortions, true: trialEvery - trialPortions}[c.want]; streams != want {
			t.Errorf("%+v: %d portions were streamed, want %d", c, streams, want)
		}
	}
}
