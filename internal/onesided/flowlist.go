package onesided

import "iter"

// flowList is an intrusive list of flows, oldest first. Adding a flow and removing one take constant time and allocate
// nothing. Unlike a map's, the cost of a walk does not depend on how long the list has once been.
type flowList struct{ first, last *flowNode }

// flowNode is a flow's place in one list. Whatever guards the list guards its nodes.
type flowNode struct {
	flow           *flow
	list           *flowList // nil while it is in none
	previous, next *flowNode
}

// add moves a node to the end of the list, from whichever list it is in.
func (l *flowList) add(n *flowNode) {
	n.remove()
	n.list = l
	n.previous = l.last
	if l.last == nil {
		l.first = n
	} else {
		l.last.next = n
	}
	l.last = n
}

// remove takes a node out of its list, if it is in one.
func (n *flowNode) remove() {
	if n.list == nil {
		return
	}
	if n.previous == nil {
		n.list.first = n.next
	} else {
		n.previous.next = n.next
	}
	if n.next == nil {
		n.list.last = n.previous
	} else {
		n.next.previous = n.previous
	}
	n.list, n.previous, n.next = nil, nil, nil
}

func (l *flowList) all() iter.Seq[*flow] {
	return func(yield func(*flow) bool) {
		for n := l.first; n != nil; n = n.next {
			if !yield(n.flow) {
				return
			}
		}
	}
}
