package shm

import (
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// inBothModes runs a test on three ranks with futexes, and then with events.
// Each has its own mapping, as in separate processes.
func inBothModes(t *testing.T, test func(t *testing.T, views []*Segment)) {
	for _, sockets := range []bool{false, true} {
		t.Run(fmt.Sprint("sockets=", sockets), func(t *testing.T) {
			d := create(t, 3, sockets)
			test(t, []*Segment{mapAs(t, d, 3, 0), mapAs(t, d, 3, 1), mapAs(t, d, 3, 2)})
		})
	}
}

// await waits as the engine does, and reports false if a wake-up was lost.
func await(doorbell *Doorbell, from int, done func() bool) bool {
	defer doorbell.Disarm()
	for began := time.Now(); time.Since(began) < testLimit; doorbell.Sleep(testLimit, nil) {
		doorbell.Arm(from)
		if done() {
			return true
		}
	}
	return false
}

func TestNoWakeUpIsLost(t *testing.T) {
	inBothModes(t, func(t *testing.T, views []*Segment) {
		var ranks sync.WaitGroup
		for rank := range 2 {
			conn := views[rank].Conn(1 - rank)
			ranks.Go(func() {
				for turn := range 2000 {
					if turn%2 == rank {
						conn.Send(new(wire.Header), nil)
					} else if await(views[rank].Doorbell(), 1-rank, func() bool { h, _ := conn.Peek(); return h != nil }) {
						conn.Read(nil)
					} else {
						t.Errorf("rank %d slept through turn %d", rank, turn)
						return
					}
				}
			})
		}
		ranks.Wait()
	})
}

func TestOnlyAwaitedNewsEndsASleep(t *testing.T) {
	inBothModes(t, func(t *testing.T, views []*Segment) {
		doorbell := views[0].Doorbell()
		views[0].Conn(1).Send(new(wire.Header), nil)
		conn, staging := views[1].Conn(0), views[1].Staging()
		for name, news := range map[string]func(){
			"Send":    func() { conn.Send(new(wire.Header), nil) },
			"Read":    func() { conn.Read(nil) },
			"Publish": func() { staging.Publish(0, 0, new(wire.Signature)) },
			"Finish":  func() { staging.Finish(0) },
		} {
			for _, from := range []int{transport.Anyone, 1} {
				doorbell.Arm(from)
				news()
				expectWaking(t, doorbell, nil, name)
			}
			doorbell.Arm(2)
			news()
			if doorbell.word.Load() == awake {
				t.Errorf("rank 1's %s woke a rank that waits for rank 2", name)
			}
			var ringing sync.WaitGroup
			ringing.Go(doorbell.Ring)
			expectWaking(t, doorbell, nil, "Ring")
			ringing.Wait()
		}
	})
}

func expectWaking(t *testing.T, doorbell *Doorbell, sockets []unix.PollFd, cause string) {
	t.Helper()
	began := time.Now()
	doorbell.Sleep(testLimit, sockets)
	if time.Since(began) >= testLimit {
		t.Fatalf("%s did not end the sleep", cause)
	}
	doorbell.Disarm()
}

func TestReadySocketEndsASleepAndAnOldRingDoesNot(t *testing.T) {
	doorbell, err := NewDoorbell(true)
	check(t, err)
	defer doorbell.Close()
	r, w, err := os.Pipe()
	check(t, err)
	defer r.Close()
	check(t, w.Close())

	doorbell.Arm(transport.Anyone)
	expectWaking(t, doorbell, []unix.PollFd{{Fd: int32(r.Fd()), Events: unix.POLLIN}}, "a ready descriptor")
	doorbell.Arm(transport.Anyone)
	doorbell.Ring()
	expectWaking(t, doorbell, nil, "Ring")
	doorbell.Ring()
	if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(doorbell.event), Events: unix.POLLIN}}, 0); n > 0 {
		t.Error("the event is still raised, so the next sleep would end at once")
	}
}
