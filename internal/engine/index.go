package engine

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// index holds transfers by a key, such as a tag, and gives those of one key back in the order in which they came.
// It is a hash table whose chains run through the transfers, because a map would allocate as keys come and go.
type index struct {
	few     transfers   // the only chain, until there have been more than mostUnhashed transfers at once
	buckets []transfers // a power of two of them
	count   int
}

// mostUnhashed is how many transfers take about as long to search as to hash.
const mostUnhashed = 8

// growth is large because moving a transfer misses the cache, and a bucket is tiny beside a transfer.
const growth = 8

// indexSeed keeps a program from having tags that collide in every run.
var indexSeed = wire.Random()

func (x *index) chain(key uint64) *transfers {
	if len(x.buckets) == 0 {
		return &x.few
	}
	return &x.buckets[operation.Mix(indexSeed, operation.Mix(indexSeed, key))&uint64(len(x.buckets)-1)]
}

func (x *index) put(key uint64, t *transfer) {
	if x.count >= max(len(x.buckets), mostUnhashed) {
		x.grow()
	}
	t.key = key
	x.chain(key).push(t)
	x.count++
}

// first returns the oldest transfer that has a key, or nil.
func (x *index) first(key uint64) *transfer {
	t := x.chain(key).head
	for t != nil && t.key != key {
		t = t.next
	}
	return t
}

// take removes and returns the oldest transfer that has a key, or nil.
func (x *index) take(key uint64) *transfer {
	chain := x.chain(key)
	var previous *transfer
	for t := chain.head; t != nil; previous, t = t, t.next {
		if t.key == key {
			x.count--
			return chain.removeAfter(previous)
		}
	}
	return nil
}

func (x *index) grow() {
	old := x.buckets
	x.buckets = make([]transfers, growth*x.count)
	x.rehash(&x.few)
	for i := range old {
		x.rehash(&old[i])
	}
}

func (x *index) rehash(chain *transfers) {
	for chain.head != nil {
		t := chain.pop()
		x.chain(t.key).push(t)
	}
}
