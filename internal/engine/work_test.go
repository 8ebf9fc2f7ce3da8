package engine

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// lastMoment is a socket and its rank's doorbell. The socket's acknowledgement comes once the
// doorbell is armed, too late for any poll, and is taken in by a Peek that has no frame to show.
type lastMoment struct {
	transport.Conn
	armed              bool
	sent, acknowledged uint64
	overslept          bool
}

func (*lastMoment) MaxPayload() int        { return 1 << 10 }
func (*lastMoment) Err() error             { return nil }
func (*lastMoment) Drain() bool            { return true }
func (*lastMoment) Close()                 {}
func (*lastMoment) Interest() (int, int16) { return -1, 0 }
func (m *lastMoment) Flush() uint64        { return m.acknowledged }

func (m *lastMoment) Send(*wire.Header, []byte) bool {
	m.sent++
	return true
}

func (m *lastMoment) Peek() (*wire.Header, int) {
	if m.armed {
		m.acknowledged = m.sent
	}
	return nil, 0
}

func (*lastMoment) Ring()                                {}
func (m *lastMoment) Arm(int)                            { m.armed = true }
func (m *lastMoment) Disarm()                            { m.armed = false }
func (m *lastMoment) Sleep(time.Duration, []unix.PollFd) { m.overslept = true }

func TestARankDoesNotSleepOnAnAcknowledgementThatItHasRead(t *testing.T) {
	link := new(lastMoment)
	e := New(Config{
		Size: 2, History: new(operation.History), Host: []int{0}, Doorbell: link, System: progress.OS{}, CloseLimit: time.Minute,
	})
	e.Attach(1, link)
	send := operation.Checked{Peer: 1}
	send.Kind = operation.Send
	_, outcome := e.Submit(t.Context(), []operation.Checked{send}, Options{Wait: UntilDone})
	e.Close()
	if outcome != nil || link.acknowledged != 1 || link.overslept {
		t.Errorf("got %+v, with the link at %+v", outcome, link)
	}
}
