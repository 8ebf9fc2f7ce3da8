package operation

import (
	"sync"
	"sync/atomic"
)

const (
	// HistoryLength is the number of collectives that a History keeps.
	HistoryLength = 1024
	// MaxLead is how many collectives a rank may get ahead of one that it sends to. Two ranks can compare
	// their histories only while they are within HistoryLength of each other, even down a deep tree of senders.
	MaxLead = HistoryLength / 8
)

// History numbers one rank's collectives and remembers the last of them. Neighbours compare their histories
// to find a mismatch between ranks that exchange no data. One goroutine at a time appends, and any may read.
//
// A lock in each Append would show in a small collective. So the ring has a batch of spare slots ahead of the records that
// readers may look at, and the writer takes the lock only once for each batch, which keeps it from lapping a reader.
type History struct {
	latest   atomic.Uint64          // is stored after its record
	onAppend atomic.Pointer[func()] // nil unless OnNextAppend has been called since the last Append
	reading  sync.Mutex
	records  [HistoryLength + historyBatch]Record
}

const historyBatch = 64

// Advance turns the record of one collective into that of the next. The zero Record comes before the first.
func (r *Record) Advance(next *Call, fingerprint uint64) {
	r.Call = *next
	r.Seq++
	r.Digest = Mix(r.Digest, fingerprint)
}

func (h *History) slot(seq uint64) *Record { return &h.records[seq%uint64(len(h.records))] }

// Append enters the record that follows the latest one.
func (h *History) Append(r *Record) {
	if r.Seq%historyBatch == 0 {
		h.reading.Lock()
		defer h.reading.Unlock()
	}
	*h.slot(r.Seq) = *r
	h.latest.Store(r.Seq)
	if h.onAppend.Load() != nil {
		(*h.onAppend.Swap(nil))()
	}
}

// OnNextAppend has the next Append call a function, which must not block or use the History. An Append that
// does not call it is seen by the caller's next look. It lets the monitor of an idle communicator do without a timer.
func (h *History) OnNextAppend(call func()) { h.onAppend.Store(&call) }

// Latest returns the number of the last collective, or 0 before the first.
func (h *History) Latest() uint64 { return h.latest.Load() }

// Recent appends up to n of the last records to list, oldest first.
func (h *History) Recent(list []Record, n int) []Record {
	h.reading.Lock()
	defer h.reading.Unlock()
	latest := h.Latest()
	for seq := latest - min(latest, uint64(n), HistoryLength) + 1; seq <= latest; seq++ {
		list = append(list, *h.slot(seq))
	}
	return list
}

// Difference is the first place found where two ranks' collectives differ.
type Difference struct {
	Ours, Theirs Record
	// Earlier means that these two calls may be the same, and that the cause
	// may lie before the records compared.
	Earlier bool
}

// Compare looks for a difference from another rank's records, given oldest first.
func (h *History) Compare(theirs []Record) (Difference, bool) {
	h.reading.Lock()
	defer h.reading.Unlock()
	latest, agreed := h.Latest(), uint64(0)
	for _, their := range theirs {
		if their.Seq > latest || latest-their.Seq >= HistoryLength {
			continue
		}
		if our := *h.slot(their.Seq); our != their {
			return Difference{Ours: our, Theirs: their, Earlier: our.Seq != agreed+1}, true
		}
		agreed = their.Seq
	}
	return Difference{}, false
}
