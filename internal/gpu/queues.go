package gpu

import (
	"sync"
	"syscall"
)

// PerThreadStream is cudaStreamPerThread, which names a different stream on each thread.
const PerThreadStream Stream = 2

// Queue identifies the queue of a caller's stream, on every thread.
type Queue struct {
	stream Stream
	thread int // 0 unless the stream is PerThreadStream
}

// QueueOf returns the queue that a stream's handle names on the calling thread.
func QueueOf(stream Stream) Queue {
	if stream == PerThreadStream {
		return Queue{stream, syscall.Gettid()}
	}
	return Queue{stream: stream}
}

// Queues counts the entries that communicators have in the queues of callers' streams. It is safe for concurrent use.
type Queues struct {
	mu      sync.Mutex
	lengths map[Queue]int
}

// Add changes a queue's count.
func (q *Queues) Add(queue Queue, entries int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lengths == nil {
		q.lengths = make(map[Queue]int)
	}
	q.lengths[queue] += entries
	if q.lengths[queue] == 0 {
		delete(q.lengths, queue)
	}
}

// Length returns a queue's count.
func (q *Queues) Length(queue Queue) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.lengths[queue]
}
