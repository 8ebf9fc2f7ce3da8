package p2p

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// index holds messages by a key, such as a tag, and gives those of one key back in the order in which they came.
// It is a hash table whose chains run through the messages, because a map would allocate as keys come and go.
type index struct {
	few     queue   // the only chain, until there have been more than mostUnhashed messages at once
	buckets []queue // a power of two of them
	count   int
}

// mostUnhashed is how many messages take about as long to search as to hash.
const mostUnhashed = 8

// growth is large because moving a message misses the cache, and a bucket is tiny beside a message.
const growth = 8

// indexSeed keeps a program from having tags that collide in every run.
var indexSeed = wire.Random()

func (x *index) chain(key uint64) *queue {
	if len(x.buckets) == 0 {
		return &x.few
	}
	return &x.buckets[operation.Mix(indexSeed, operation.Mix(indexSeed, key))&uint64(len(x.buckets)-1)]
}

func (x *index) put(key uint64, m *Message) {
	if x.count >= max(len(x.buckets), mostUnhashed) {
		x.grow()
	}
	m.key = key
	x.chain(key).push(m)
	x.count++
}

// first returns the oldest message that has a key, or nil.
func (x *index) first(key uint64) *Message {
	m := x.chain(key).head
	for m != nil && m.key != key {
		m = m.next
	}
	return m
}

// take removes and returns the oldest message that has a key, or nil.
func (x *index) take(key uint64) *Message {
	chain := x.chain(key)
	var previous *Message
	for m := chain.head; m != nil; previous, m = m, m.next {
		if m.key == key {
			x.count--
			return chain.removeAfter(previous)
		}
	}
	return nil
}

func (x *index) grow() {
	old := x.buckets
	x.buckets = make([]queue, growth*x.count)
	x.rehash(&x.few)
	for i := range old {
		x.rehash(&old[i])
	}
}

func (x *index) rehash(chain *queue) {
	for chain.head != nil {
		m := chain.pop()
		x.chain(m.key).push(m)
	}
}
