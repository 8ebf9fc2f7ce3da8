package operation

import "sync"

const (
	// HistoryLength is the number of collectives that a History keeps.
	HistoryLength = 1024
	// MaxLead is how many collectives a rank may get ahead of one that it sends to. Two ranks can compare
	// their histories only while they are within HistoryLength of each other, even down a deep tree of senders.
	MaxLead = HistoryLength / 8
)

// History numbers one rank's collectives and remembers the last of them. Neighbours compare their histories
// to find a mismatch between ranks that exchange no data. It is safe for concurrent use.
type History struct {
	mu       sync.Mutex // guards the rest
	latest   uint64
	onAppend func() // nil unless OnNextAppend has been called since the last Append
	records  [HistoryLength]Record
}

// Advance turns the record of one collective into that of the next. The zero Record comes before the first.
func (r *Record) Advance(next *Call, fingerprint uint64) {
	r.Call = *next
	r.Seq++
	r.Digest = Mix(r.Digest, fingerprint)
}

// Append enters the record that follows the latest one.
func (h *History) Append(r *Record) {
	h.mu.Lock()
	h.latest = r.Seq
	h.records[h.latest%HistoryLength] = *r
	if h.onAppend != nil {
		h.onAppend()
		h.onAppend = nil
	}
	h.mu.Unlock()
}

// OnNextAppend has the next Append call a function, which must not block or use the History.
// It lets the monitor of an idle communicator do without a timer.
func (h *History) OnNextAppend(call func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.onAppend = call
}

// Latest returns the number of the last collective, or 0 before the first.
func (h *History) Latest() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.latest
}

// Recent appends up to n of the last records to list, oldest first.
func (h *History) Recent(list []Record, n int) []Record {
	h.mu.Lock()
	defer h.mu.Unlock()
	for seq := h.latest - min(h.latest, uint64(n), HistoryLength) + 1; seq <= h.latest; seq++ {
		list = append(list, h.records[seq%HistoryLength])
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
	h.mu.Lock()
	defer h.mu.Unlock()
	agreed := uint64(0)
	for _, their := range theirs {
		our := h.records[their.Seq%HistoryLength]
		switch {
		case our.Seq != their.Seq:
		case our == their:
			agreed = our.Seq
		default:
			return Difference{Ours: our, Theirs: their, Earlier: our.Seq != agreed+1}, true
		}
	}
	return Difference{}, false
}
