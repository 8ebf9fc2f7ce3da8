package onesided

import "iter"

// chain is a list of flows, oldest first. Adding a flow and removing one take constant time and
// allocate nothing. Unlike a map's, the cost of a walk does not depend on how long it has once been.
type chain struct{ first, last *node }

// node is a flow's place in one chain. Whatever guards the chain guards its nodes.
type node struct {
	flow           *flow
	chain          *chain // nil while it is in none
	previous, next *node
}

// add moves a node to the end of the chain, from wherever it is.
func (c *chain) add(n *node) {
	n.remove()
	n.chain, n.previous = c, c.last
	if c.last == nil {
		c.first = n
	} else {
		c.last.next = n
	}
	c.last = n
}

// remove takes a node out of its chain, if it is in one.
func (n *node) remove() {
	if n.chain == nil {
		return
	}
	if n.previous == nil {
		n.chain.first = n.next
	} else {
		n.previous.next = n.next
	}
	if n.next == nil {
		n.chain.last = n.previous
	} else {
		n.next.previous = n.previous
	}
	n.chain, n.previous, n.next = nil, nil, nil
}

func (c *chain) all() iter.Seq[*flow] {
	return func(yield func(*flow) bool) {
		for n := c.first; n != nil && yield(n.flow); {
			n = n.next
		}
	}
}
