package recorder

import (
	"math/bits"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// Kept is how many operations a Recorder remembers.
const Kept = 512

// Reading the clock twice would be a quarter of a small AllReduce. So while operations come less than rapid
// apart, only one in stride is timed, and any that has at least large bytes or has to sleep.
const (
	rapid  = Timestamp(10 * time.Microsecond)
	stride = 32
	large  = 64 << 10
)

// Timestamp is a time on this process's steady clock. Zero is one that was not read.
type Timestamp int64

// origin lies in the past, so that no reading is zero.
var origin = time.Now().Add(-time.Second)

// Now reads the clock.
func Now() Timestamp { return Timestamp(time.Since(origin)) }

// At returns the timestamp of a time that came from [time.Now].
func At(t time.Time) Timestamp { return Timestamp(t.Sub(origin)) }

// Time returns the wall-clock time of a timestamp, going by how the wall clock is set at present.
func (t Timestamp) Time() time.Time { return time.Now().Add(time.Duration(t - Now())) }

// Entry is one operation. Its timestamps are zero if it was not timed.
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

// Counts sums up the operations of one kind.
type Counts struct {
	Done, Failed, Bytes uint64
	Timed               [Buckets + 1]uint64 // a histogram of those that were timed
	Time                time.Duration       // that the timed ones took
}

// Totals has the counts of each kind.
type Totals [operation.Limit]Counts

// Add adds other totals to t.
func (t *Totals) Add(other *Totals) {
	for kind := range t {
		own, their := &t[kind], &other[kind]
		own.Done += their.Done
		own.Failed += their.Failed
		own.Bytes += their.Bytes
		own.Time += their.Time
		for bucket, count := range their.Timed {
			own.Timed[bucket] += count
		}
	}
}

// Recorder is one rank's flight recorder. The zero value is ready for use, by one goroutine at a time.
type Recorder struct {
	Totals Totals

	count    uint64    // operations entered so far
	skipping int       // how many operations the last reading of the clock chose not to time
	skip     int       // how many of those are still to come
	lastRead Timestamp // that reading
	entries  [Kept]Entry
}

// Begin returns when an operation of some bytes begins, or zero if it is not to be timed.
func (r *Recorder) Begin(bytes int) Timestamp {
	if r.skip > 0 && bytes < large {
		r.skip--
		return 0
	}
	return r.readClock()
}

// readClock returns the time, and decides from the recent pace how many operations go untimed next.
func (r *Recorder) readClock() Timestamp {
	now := Now()
	begunSince := Timestamp(1 + r.skipping - r.skip)
	r.skipping = 0
	if now-r.lastRead < begunSince*rapid {
		r.skipping = stride - 1
	}
	r.skip = r.skipping
	r.lastRead = now
	return now
}

// End enters an operation that has succeeded. began is zero if it was not timed.
func (r *Recorder) End(record *operation.Record, peer, bytes int, began Timestamp) {
	entry, counts := r.enter(record, peer, began), &r.Totals[record.Kind]
	counts.Done++
	counts.Bytes += uint64(bytes)
	if began == 0 {
		return
	}
	entry.Ended = Now()
	took := time.Duration(entry.Ended - began)
	counts.Timed[bucketOf(took)]++
	counts.Time += took
}

// Fail enters an operation that has failed. One that was not timed seems to have begun as it ended.
func (r *Recorder) Fail(record *operation.Record, peer int, began Timestamp) {
	entry := r.enter(record, peer, began)
	entry.Failed = true
	entry.Ended = Now()
	if began == 0 {
		entry.Began = entry.Ended
	}
	r.Totals[record.Kind].Failed++
}

func (r *Recorder) enter(record *operation.Record, peer int, began Timestamp) *Entry {
	entry := &r.entries[r.count%Kept]
	// The caller has just written these fields one by one, and a wider read of them would stall.
	entry.Call, entry.Seq, entry.Digest = record.Call, record.Seq, record.Digest
	entry.Began, entry.Ended = began, 0
	entry.Peer = int32(peer)
	entry.Failed = false
	r.count++
	return entry
}

// Entries returns the operations that the recorder remembers, in the order in which they ended.
func (r *Recorder) Entries() (entries []Entry) {
	for i := r.count - min(r.count, Kept); i < r.count; i++ {
		entries = append(entries, r.entries[i%Kept])
	}
	return entries
}
