package recorder

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

func TestItCountsAllKeepsTheLastAndTimesWhatIsSlowOrLarge(t *testing.T) {
	var r Recorder
	record := operation.Record{Call: operation.Call{Kind: operation.AllReduce}}
	enter := func(bytes int) (timed bool) {
		began := r.Begin(bytes)
		record.Seq++
		r.End(&record, 0, bytes, began)
		return began != 0
	}
	skipped := 0
	for range 10_000 {
		if !enter(8) {
			skipped++
		}
	}
	if !enter(large) {
		t.Error("a large one was not timed")
	}
	for i := range 2 * stride {
		time.Sleep(100 * time.Microsecond)
		if !enter(0) && i >= stride {
			t.Error("one that came slowly was not timed")
		}
	}
	counts, entries := r.Totals[operation.AllReduce], r.Entries()
	if skipped < 5000 || counts.Done != record.Seq || counts.Bytes != 80_000+large ||
		len(entries) != Kept || entries[Kept-1].Seq != record.Seq {
		t.Errorf("got %d skipped, %+v, and %d entries", skipped, counts, len(entries))
	}
}

func TestATimeFallsInTheFirstBucketThatHoldsIt(t *testing.T) {
	buckets := map[time.Duration]int{0: 0, 1000: 0, 1001: 1, 4000: 1, 4001: 2, Bound(5): 5, Bound(5) + 1: 6, time.Hour: Buckets}
	for took, want := range buckets {
		if got := bucketOf(took); got != want {
			t.Errorf("%v is in bucket %d, want %d", took, got, want)
		}
	}
}

// BenchmarkEntry is all that the flight recorder adds to a small operation.
func BenchmarkEntry(b *testing.B) {
	r, record := new(Recorder), operation.Record{Call: operation.Call{Kind: operation.AllReduce}}
	for b.Loop() {
		r.End(&record, 0, 8, r.Begin(8))
	}
}
