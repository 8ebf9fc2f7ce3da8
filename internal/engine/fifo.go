package engine

// link lets a value be in one fifo at a time, without allocation.
type link[T any] struct{ next *T }

func (l *link[T]) links() *link[T] { return l }

type fifo[T any, P interface {
	*T
	links() *link[T]
}] struct{ head, tail *T }

func (q *fifo[T, P]) push(item *T) {
	if q.head == nil {
		q.head = item
	} else {
		P(q.tail).links().next = item
	}
	q.tail = item
}

func (q *fifo[T, P]) pop() *T { return q.removeAfter(nil) }

func (q *fifo[T, P]) removeAfter(previous *T) *T {
	at := &q.head
	if previous != nil {
		at = &P(previous).links().next
	}
	item := *at
	own := P(item).links()
	if *at, own.next = own.next, nil; item == q.tail {
		q.tail = previous
	}
	return item
}
