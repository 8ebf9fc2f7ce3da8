package tcpstore

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

// store is the data, and what each request does to it. It does no I/O.
// Queues share the names of keys for check and wait, but are not counted, listed or deleted with them.
type store struct {
	values  map[string][]byte
	queues  map[string][][]byte   // none is empty
	waiters map[string][]*session // by key, in order of arrival
	gloo    generations
	replied func(*session) // is called when another client's request has put a reply in a session's outbox
}

// session is what the store knows of one client.
type session struct {
	outbox
	fd          int
	awaited     map[string]bool // the keys that its wait or barrier still lacks
	generations map[string]int  // of the Gloo groups that it has joined, by their prefixes
}

func newStore(replied func(*session)) *store {
	return &store{
		values: map[string][]byte{}, queues: map[string][][]byte{}, waiters: map[string][]*session{},
		gloo: generations{}, replied: replied,
	}
}

// execute carries out a request. The protocol has no reply for an error, so the caller must close the connection after one.
func (s *store) execute(from *session, r request) error {
	s.gloo.rename(from, r, s.values)
	switch r.operation {
	case opValidate:
		return errors.New("a connection was opened twice")
	case opPing:
		from.putUint32(uint32(r.number))
	case opSet, opMultiSet:
		for i, key := range r.keys {
			s.set(key, bytes.Clone(r.values[i]))
		}
	case opAppend:
		s.set(r.keys[0], append(s.values[r.keys[0]], r.values[0]...))
	case opCompareSet:
		from.putString(s.compareSet(r.keys[0], r.values[0], r.values[1]))
	case opGet, opMultiGet:
		return s.get(from, r.keys)
	case opAdd:
		return s.add(from, r.keys[0], r.number)
	case opDelete:
		before := len(s.values)
		delete(s.values, r.keys[0])
		from.putInt64(int64(before - len(s.values)))
	case opNumKeys:
		from.putInt64(int64(len(s.values)))
	case opListKeys:
		from.putInt64(int64(len(s.values)))
		for key := range s.values {
			from.putString([]byte(key))
		}
	case opCheck:
		from.putByte(s.check(r.keys))
	case opWait:
		s.wait(from, r.keys)
	case opBarrier:
		return s.barrier(from, r.keys[0], r.number)
	case opCancelWait:
		s.stopWaiting(from)
		from.putByte(waitCancelled)
	case opQueuePush:
		s.push(r.keys[0], bytes.Clone(r.values[0]))
	case opQueuePop:
		s.pop(from, r.keys[0])
	case opQueueLen:
		from.putInt64(int64(len(s.queues[r.keys[0]])))
	}
	return nil
}

func (s *store) set(key string, value []byte) {
	s.values[key] = value
	s.wakeAll(key)
}

// get replies with an empty value for an absent key. A client that wants to wait for the key has done so already.
func (s *store) get(from *session, keys []string) error {
	size := 0
	for _, key := range keys {
		size += len(s.values[key])
	}
	if size > maxMessageSize {
		return fmt.Errorf("a reply would have %d bytes, and the limit is %d", size, maxMessageSize)
	}
	for _, key := range keys {
		from.putString(s.values[key])
	}
	return nil
}

// compareSet returns the key's value afterwards, or the expected one if the key is still absent. An absent key equals an empty value.
func (s *store) compareSet(key string, expected, desired []byte) []byte {
	current, present := s.values[key]
	switch {
	case bytes.Equal(current, expected):
		s.set(key, bytes.Clone(desired))
		return desired
	case present:
		return current
	}
	return expected
}

func (s *store) add(from *session, key string, delta int64) error {
	sum, err := s.increment(key, delta)
	if err != nil {
		return err
	}
	s.wakeAll(key)
	from.putInt64(sum)
	return nil
}

// leadingNumber matches what C's strtoll reads, which is how PyTorch reads a counter.
var leadingNumber = regexp.MustCompile(`^[[:space:]]*([-+]?\d+)`)

// increment adds to a counter, which is a value in decimal. It wakes no one.
func (s *store) increment(key string, delta int64) (int64, error) {
	sum := delta
	if value, present := s.values[key]; present {
		var digits string
		if match := leadingNumber.FindSubmatch(value); match != nil {
			digits = string(match[1])
		}
		n, err := strconv.ParseInt(digits, 10, 64)
		if err != nil {
			// The value may be a secret, so the error shows only the key.
			return 0, fmt.Errorf("a request adds to the key %.100q, whose value is not a number of 64 bits", key)
		}
		sum += n
	}
	s.values[key] = strconv.AppendInt(nil, sum, 10)
	return sum, nil
}

func (s *store) hasValue(key string) bool {
	_, present := s.values[key]
	return present
}

func (s *store) check(keys []string) byte {
	if slices.ContainsFunc(keys, func(key string) bool { return !s.hasValue(key) && len(s.queues[key]) == 0 }) {
		return someAbsent
	}
	return allPresent
}

func (s *store) push(key string, value []byte) {
	s.queues[key] = append(s.queues[key], value)
	s.wakeOne(key)
}

// pop replies with the queue's length, and then with its first value if it has one.
func (s *store) pop(from *session, key string) {
	queue := s.queues[key]
	from.putInt64(int64(len(queue)))
	if len(queue) == 0 {
		return
	}
	from.putString(queue[0])
	queue[0] = nil
	s.queues[key] = queue[1:]
	if len(queue) == 1 {
		delete(s.queues, key)
	}
}
