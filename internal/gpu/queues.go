package gpu

import "sync"

// Queues counts the entries that communicators have in the queues of callers' streams. It is safe for concurrent use.
type Queues struct {
	mu      sync.Mutex
	lengths map[Stream]int
}

// Add changes a stream's count.
func (q *Queues) Add(stream Stream, entries int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lengths == nil {
		q.lengths = make(map[Stream]int)
	}
	q.lengths[stream] += entries
	if q.lengths[stream] == 0 {
		delete(q.lengths, stream)
	}
}

// Length returns a stream's count.
func (q *Queues) Length(stream Stream) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.lengths[stream]
}
