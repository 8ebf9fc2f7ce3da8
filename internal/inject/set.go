package inject

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Set is the rules that some communicators obey. The zero Set is empty, and it is safe for concurrent use.
type Set struct {
	mu    sync.Mutex
	rules []*armed // disarmed ones too, for their counts
	any   atomic.Bool
	log   atomic.Pointer[slog.Logger] // of the last communicator that took the set
}

type armed struct {
	Rule
	off         atomic.Bool
	calls, hits int64
	dice        *rand.Rand
}

// Arm adds rules, or none if one is bad. A rule that was armed before starts afresh.
func (s *Set) Arm(rules []Rule) error {
	for _, r := range rules {
		if err := r.check(); err != nil {
			return fmt.Errorf("in the rule %q: %w", r, err)
		}
	}
	warn(s.log.Load(), rules)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range rules {
		if i := s.find(r); i >= 0 {
			s.rules[i].off.Store(true)
			s.rules = slices.Delete(s.rules, i, i+1)
		}
		s.rules = append(s.rules, &armed{Rule: r, dice: rand.New(rand.NewPCG(r.seed, 0))})
		s.any.Store(true)
	}
	return nil
}

func (s *Set) find(r Rule) int {
	return slices.IndexFunc(s.rules, func(a *armed) bool { return a.Rule == r })
}

// Disarm ends all rules, and the stalls and delays that they began.
func (s *Set) Disarm() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.any.Store(false)
	for _, a := range s.rules {
		a.off.Store(true)
	}
}

// Hits returns how often a rule has struck since it was last armed.
func (s *Set) Hits(r Rule) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.find(r); i >= 0 {
		return int(s.rules[i].hits)
	}
	return 0
}

// WarnOn logs the rules that are armed, now and later.
func (s *Set) WarnOn(log *slog.Logger) {
	var rules []Rule
	s.mu.Lock()
	for _, a := range s.rules {
		if !a.off.Load() {
			rules = append(rules, a.Rule)
		}
	}
	s.mu.Unlock()
	s.log.Store(log)
	warn(log, rules)
}

func warn(log *slog.Logger, rules []Rule) {
	for i := 0; i < len(rules) && log != nil; i++ {
		log.Warn("tutti: a fault is armed", "rule", rules[i].String())
	}
}

// Site is where one rank asks whether a fault strikes. With a nil Set none does.
type Site struct {
	Set  *Set
	Rank int
	Log  *slog.Logger
}

// ErrInjected is the error of a call that a fault has struck.
var ErrInjected = errors.New("injected fault")

// NoPeer is the peer of a call that concerns a whole host.
const NoPeer = -1

// Strike is a fault that has struck. The zero value is none.
type Strike struct {
	Kind  string
	rule  *armed
	began time.Time
}

// Sending counts a frame or a round, and returns what strikes it. If that is to pass by itself, wake is called when it has.
func (at *Site) Sending(transport string, peer int, wake func()) Strike {
	if at.Set == nil || !at.Set.any.Load() {
		return Strike{}
	}
	strike := at.consult(transport, "", peer, 0)
	if strike.rule != nil && strike.rule.duration > 0 {
		time.AfterFunc(strike.rule.duration, wake)
	}
	return strike
}

// Refuses counts an attempt to connect, and reports whether it fails.
func (at *Site) Refuses(transport string, peer int) bool {
	return at.Set != nil && at.consult(transport, Refuse, peer, 0).rule != nil
}

// OnRail counts a call on an RDMA rail for the rules of one kind, and returns what strikes it.
func (at *Site) OnRail(kind string, peer, rail int) Strike {
	if !at.Set.any.Load() {
		return Strike{}
	}
	return at.consult(RDMA, kind, peer, rail)
}

// consult counts the call for every rule that selects it. Of those that are due, the
// first strikes. With no kind, it is for those that strike what is sent.
func (at *Site) consult(transport, kind string, peer, rail int) (strike Strike) {
	at.Set.mu.Lock()
	defer at.Set.mu.Unlock()
	for _, a := range at.Set.rules {
		meant := a.kind == kind || kind == "" && (a.kind == Reset || a.kind == Stall || a.kind == Delay)
		if !meant || a.off.Load() || a.transport != transport || !a.rank.takes(at.Rank) || !a.peer.takes(peer) || !a.rail.takes(rail) {
			continue
		}
		a.calls++
		due := (!a.random || a.dice.Float64() < a.probability) && a.calls >= a.nth && a.hits < a.budget()
		if due && strike.rule == nil {
			if a.hits++; a.hits&(a.hits-1) == 0 { // ever more rarely, and outside the locks
				go at.Log.Warn("tutti: injecting a fault", "rule", a.String(), "rank", at.Rank, "hits", a.hits)
			}
			strike = Strike{a.kind, a, time.Now()}
		}
	}
	return strike
}

func (r Rule) budget() int64 {
	switch {
	case r.times > 0:
		return r.times
	case r.nth > 0 && !r.random:
		return 1
	}
	return 1<<63 - 1
}

// Code returns the errno of a post, or the status of a completion. 12 is both ENOMEM and a peer that does not answer.
func (s *Strike) Code() int { return int(cmp.Or(s.rule.errno, s.rule.status, 12)) }

// Idle reports whether a poll fails even if nothing has completed.
func (s *Strike) Idle() bool { return s.rule.idle }

// Holds reports whether the strike is a stall or a delay that has not passed.
func (s *Strike) Holds() bool {
	if s.rule == nil {
		return false
	}
	if s.Kind == Reset || s.rule.off.Load() || s.rule.duration > 0 && time.Since(s.began) >= s.rule.duration {
		s.rule = nil
	}
	return s.rule != nil
}
