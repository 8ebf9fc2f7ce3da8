package recorder

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

func TestItCountsAllKeepsTheLastAndTimesWhatIsSlowOrLarge(t *testing.T) {
	var j Recorder
	record := operation.Record{Call: operation.Call{Kind: operation.AllReduce}}
	enter := func(bytes int) (timed bool) {
		began := j.Begin(bytes)
		record.Seq++
		j.End(&record, 0, bytes, began)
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
		if time.Sleep(100 * time.Microsecond); !enter(0) && i >= stride {
			t.Error("one that came slowly was not timed")
		}
	}
	counts, entries := j.Totals[operation.AllReduce], j.Entries()
	if skipped < 5000 || counts.Done != record.Seq || counts.Bytes != 80_000+large || len(entries) != Kept || entries[Kept-1].Seq != record.Seq {
		t.Errorf("got %d skipped, %+v, and %d entries", skipped, counts, len(entries))
	}
}

func TestATimeFallsInTheFirstBucketThatHoldsIt(t *testing.T) {
	for took, want := range map[time.Duration]int{0: 0, 1000: 0, 1001: 1, 4000: 1, 4001: 2, Bound(5): 5, Bound(5) + 1: 6, time.Hour: Buckets} {
		if got := bucketOf(took); got != want {
			t.Errorf("%v is in bucket %d, want %d", took, got, want)
		}
	}
}

// BenchmarkEntry is all that the journal adds to a small operation.
func BenchmarkEntry(b *testing.B) {
	j, record := new(Recorder), operation.Record{Call: operation.Call{Kind: operation.AllReduce}}
	for b.Loop() {
		j.End(&record, 0, 8, j.Begin(8))
	}
}
