package operation

import "testing"

func historyOf(counts ...int64) *History {
	h := new(History)
	var r Record
	for _, count := range counts {
		call := Call{Kind: AllReduce, Count: count}
		r.Advance(&call, call.Fingerprint(nil))
		h.Append(&r)
	}
	return h
}

func TestCompareFindsTheFirstDifference(t *testing.T) {
	ours, theirs := historyOf(1, 2, 3, 4), historyOf(1, 9, 3)
	if d, ok := ours.Compare(theirs.Recent(nil, HistoryLength)); !ok || d.Earlier || d.Ours.Count != 2 || d.Theirs.Count != 9 {
		t.Errorf("whole history: %+v, %v", d, ok)
	}
	if d, ok := ours.Compare(theirs.Recent(nil, 1)); !ok || !d.Earlier {
		t.Errorf("an equal call after a different one: %+v, %v", d, ok)
	}
}

func TestBeingAheadIsNoDifference(t *testing.T) {
	far := historyOf(make([]int64, 3*HistoryLength)...)
	for _, near := range []*History{historyOf(), historyOf(0, 0), historyOf(make([]int64, 3*HistoryLength-5)...)} {
		_, forward := near.Compare(far.Recent(nil, HistoryLength))
		_, backward := far.Compare(near.Recent(nil, HistoryLength))
		if forward || backward {
			t.Errorf("%d calls differ from %d of the same", near.Latest(), far.Latest())
		}
	}
}

func TestAReaderSeesWholeRecordsWhileTheWriterRunsOn(t *testing.T) {
	const calls = 200 * HistoryLength
	h := new(History)
	go func() {
		var r Record
		for seq := range int64(calls) {
			r.Advance(&Call{Count: seq + 1}, 0)
			h.Append(&r)
		}
	}()
	for h.Latest() < calls {
		recent := h.Recent(nil, HistoryLength)
		for i, r := range recent {
			if r.Seq != recent[0].Seq+uint64(i) || r.Count != int64(r.Seq) {
				t.Fatalf("record %d from #%d is %+v", i, recent[0].Seq, r)
			}
		}
		if d, differs := h.Compare(recent); differs {
			t.Fatalf("the history differs from itself: %+v", d)
		}
	}
}
