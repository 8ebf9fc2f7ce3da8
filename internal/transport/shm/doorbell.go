package shm

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
)

const (
	noEvent sys.Event = -1

	// The values of a doorbellWord.
	awake     = 0
	forAnyone = forRank + transport.Anyone
	forRank   = 2 // plus the rank whose news the owner sleeps for
)

// doorbellWord is set by its owner before sleeping, and cleared by whoever wakes it.
type doorbellWord struct {
	atomic.Uint32
	_ [line - 4]byte
}

// Doorbell implements transport.Doorbell. Ringing a rank that is awake costs one load.
//
// A rank with only local peers sleeps on a futex. One that also has sockets
// sleeps in poll, where an eventfd stands in for the futex.
type Doorbell struct {
	word  *atomic.Uint32
	event sys.Event     // noEvent if the owner sleeps on the futex
	armed uint32        // what Arm stored; only the owner uses it
	fds   []unix.PollFd // likewise
}

// NewDoorbell returns a doorbell for a rank that shares no segment. Close releases it.
func NewDoorbell(sockets bool) (*Doorbell, error) {
	b := &Doorbell{word: new(atomic.Uint32), event: noEvent}
	var err error
	if sockets {
		b.event, err = sys.NewEvent()
	}
	return b, err
}

// Close releases a doorbell that NewDoorbell made.
func (b *Doorbell) Close() {
	if b.event != noEvent {
		b.event.Close()
	}
}

// Arm implements transport.Doorbell.
func (b *Doorbell) Arm(from int) {
	b.armed = uint32(forRank + from)
	b.word.Store(b.armed)
}

// Disarm implements transport.Doorbell.
func (b *Doorbell) Disarm() { b.word.Store(awake) }

// Sleep implements transport.Doorbell.
func (b *Doorbell) Sleep(limit time.Duration, sockets []unix.PollFd) {
	if b.event == noEvent {
		sys.FutexWait(b.word, b.armed, limit)
		return
	}
	b.fds = append(append(b.fds[:0], sockets...), unix.PollFd{Fd: int32(b.event), Events: unix.POLLIN})
	sys.Poll(b.fds, limit)
	if b.fds[len(sockets)].Revents != 0 {
		b.event.Lower()
	}
}

// Ring implements transport.Doorbell.
func (b *Doorbell) Ring() {
	if b.word.Load() != awake {
		b.wake()
	}
}

// ringFrom wakes the owner if it waits for news from rank.
func (b *Doorbell) ringFrom(rank int) {
	if state := b.word.Load(); state == forAnyone || state == uint32(forRank+rank) {
		b.wake()
	}
}

// ringAll wakes each rank that waits for news from one of them.
func ringAll(doorbells []Doorbell, from int) {
	for rank := range doorbells {
		if doorbell := &doorbells[rank]; doorbell.word.Load() != awake { // this spares the usual case a call
			doorbell.ringFrom(from)
		}
	}
}

func (b *Doorbell) wake() {
	switch {
	case b.word.Swap(awake) == awake:
	case b.event == noEvent:
		sys.FutexWake(b.word)
	default:
		b.event.Raise()
	}
}
