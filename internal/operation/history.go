package operation

import "sync"

const (
	// HistoryLength is the number of collectives that a Ledger keeps.
	HistoryLength = 1024
	// MaxLead is how many a rank may get ahead of one that it sends to. Two ranks
	// can compare ledgers only within Remembered, even down a deep tree of senders.
	MaxLead = HistoryLength / 8
)

// History numbers one rank's collectives and remembers the last of them. It is
// safe for concurrent use.
type History struct {
	mu      sync.Mutex
	latest  uint64
	records [HistoryLength]Record
}

// Append enters the next collective, and fills in its Seq and Digest.
func (l *History) Append(r *Record, fingerprint uint64) {
	l.mu.Lock()
	r.Digest = Mix(l.records[l.latest%HistoryLength].Digest, fingerprint)
	l.latest++
	r.Seq = l.latest
	l.records[l.latest%HistoryLength] = *r
	l.mu.Unlock()
}

// Latest returns the number of the last collective, or 0 before the first.
func (l *History) Latest() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latest
}

// Recent appends up to n of the last records to list, oldest first.
func (l *History) Recent(list []Record, n int) []Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	for seq := l.latest - min(l.latest, uint64(n), HistoryLength) + 1; seq <= l.latest; seq++ {
		list = append(list, l.records[seq%HistoryLength])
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
func (l *History) Compare(theirs []Record) (Difference, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	agreed := uint64(0)
	for _, their := range theirs {
		our := l.records[their.Seq%HistoryLength]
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
