package tcpstore

import "slices"

// wait replies once each key has been present, though not all need be so at one time.
// The server keeps no clock: a client whose time is up sends opCancelWait.
func (s *store) wait(from *session, keys []string) {
	if s.check(keys) == allPresent {
		from.putByte(waitOver)
		return
	}
	// As in PyTorch, a queue that is awaited along with an absent key needs another push.
	s.startWaiting(from, slices.DeleteFunc(keys, s.hasValue))
}

// barrier counts an arrival in the key's value, and replies once that count has reached size.
// An arrival that is cancelled still counts.
func (s *store) barrier(from *session, key string, size int64) error {
	arrived, err := s.increment(key, 1)
	if err != nil {
		return err
	}
	if arrived < size {
		s.startWaiting(from, []string{key})
		return nil
	}
	s.wakeAll(key)
	from.putByte(waitOver)
	return nil
}

func (s *store) startWaiting(waiter *session, keys []string) {
	s.stopWaiting(waiter)
	waiter.awaited = make(map[string]bool, len(keys))
	for _, key := range keys {
		if !waiter.awaited[key] {
			waiter.awaited[key] = true
			s.waiters[key] = append(s.waiters[key], waiter)
		}
	}
}

func (s *store) stopWaiting(waiter *session) {
	for key := range waiter.awaited {
		s.setWaiters(key, slices.DeleteFunc(s.waiters[key], func(other *session) bool { return other == waiter }))
	}
	waiter.awaited = nil
}

func (s *store) setWaiters(key string, waiters []*session) {
	if len(waiters) == 0 {
		delete(s.waiters, key)
		return
	}
	s.waiters[key] = waiters
}

func (s *store) wakeAll(key string) {
	for len(s.waiters[key]) > 0 {
		s.wakeOne(key)
	}
}

// wakeOne gives a key to its waiters in order of arrival, until that ends the wait of one of them.
// A push ends only one wait, since only one client can pop the value.
func (s *store) wakeOne(key string) {
	for len(s.waiters[key]) > 0 {
		waiter := s.waiters[key][0]
		s.setWaiters(key, s.waiters[key][1:])
		delete(waiter.awaited, key)
		if len(waiter.awaited) == 0 {
			waiter.putByte(waitOver)
			s.replied(waiter)
			return
		}
	}
}
