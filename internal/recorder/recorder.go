// Package recorder keeps a rank's last operations, and counts all of them.
package recorder

import (
	"math/bits"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

const (
	// Kept is how many operations a journal remembers.
	Kept = 512

	// Reading the clock twice would be a quarter of a small AllReduce. So while operations
	// come less than rapid apart, one in stride is timed, and any that is large or has to sleep.
	rapid  = Timestamp(10 * time.Microsecond)
	stride = 32
	large  = 64 << 10
)

// Timestamp is a time on this process's steady clock. Zero is one that was not read.
type Timestamp int64

var origin = time.Now().Add(-time.Second)

// Now reads the clock.
func Now() Timestamp { return Timestamp(time.Since(origin)) }

// At converts a time.
func At(t time.Time) Timestamp { return Timestamp(t.Sub(origin)) }

// Time converts back, to what the wall clock would say now of it.
func (m Timestamp) Time() time.Time { return time.Now().Add(time.Duration(m - Now())) }

// Entry is an operation.
type Entry struct {
	operation.Record
	Began, Ended Timestamp
	Peer         int32 // of a message
	Failed       bool
}

// Buckets is the number of bounds in a histogram of times.
const Buckets = 14

// Bound returns the longest time in a bucket: 1 µs, 4 µs, and so on to a minute.
func Bound(bucket int) time.Duration { return time.Microsecond << (2 * bucket) }

func bucketOf(took time.Duration) int {
	return min((bits.Len64(uint64(max(took-1, 0)/time.Microsecond))+1)/2, Buckets)
}

// Counts are those of one kind of operation.
type Counts struct {
	Done, Failed, Bytes uint64
	Timed               [Buckets + 1]uint64
	Time                time.Duration // of those
}

// Totals has them for each kind.
type Totals [operation.Limit]Counts

// Add counts what others have.
func (t *Totals) Add(other *Totals) {
	for kind := range t {
		own, their := &t[kind], &other[kind]
		own.Done, own.Failed, own.Bytes, own.Time = own.Done+their.Done, own.Failed+their.Failed, own.Bytes+their.Bytes, own.Time+their.Time
		for bucket, count := range their.Timed {
			own.Timed[bucket] += count
		}
	}
}

// Recorder is for one goroutine at a time.
type Recorder struct {
	Totals         Totals
	count          uint64
	skip, skipping int
	lastRead       Timestamp
	entries        [Kept]Entry
}

// Begin returns when an operation of some bytes begins, or zero if it is not to be timed.
func (j *Recorder) Begin(bytes int) Timestamp {
	if j.skip > 0 && bytes < large {
		j.skip--
		return 0
	}
	return j.read()
}

func (j *Recorder) read() Timestamp {
	now, since := Now(), Timestamp(1+j.skipping-j.skip)
	if j.skipping = 0; now-j.lastRead < since*rapid {
		j.skipping = stride - 1
	}
	j.skip, j.lastRead = j.skipping, now
	return now
}

// End enters an operation that has succeeded.
func (j *Recorder) End(r *operation.Record, peer, bytes int, began Timestamp) {
	e, counts := j.enter(r, peer, began), &j.Totals[r.Kind]
	counts.Done++
	if counts.Bytes += uint64(bytes); began == 0 {
		return
	}
	e.Ended = Now()
	took := time.Duration(e.Ended - began)
	counts.Timed[bucketOf(took)]++
	counts.Time += took
}

// Fail enters one that has not.
func (j *Recorder) Fail(r *operation.Record, peer int, began Timestamp) {
	e := j.enter(r, peer, began)
	if e.Failed, e.Ended = true, Now(); began == 0 {
		e.Began = e.Ended
	}
	j.Totals[r.Kind].Failed++
}

func (j *Recorder) enter(r *operation.Record, peer int, began Timestamp) *Entry {
	e := &j.entries[j.count%Kept]
	e.Record, e.Began, e.Ended, e.Peer, e.Failed = *r, began, 0, int32(peer), false
	j.count++
	return e
}

// Entries returns those that it has, in the order in which they ended.
func (j *Recorder) Entries() (entries []Entry) {
	for i := j.count - min(j.count, Kept); i < j.count; i++ {
		entries = append(entries, j.entries[i%Kept])
	}
	return entries
}
