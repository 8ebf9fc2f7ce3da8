package rule

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// Set is the rules that some communicators obey. The zero Set is empty, and it is safe for concurrent use.
type Set struct {
	mu    sync.Mutex
	rules []*armed                    // guarded by mu; disarmed ones stay, for their counts
	any   atomic.Bool                 // some rule is armed; written under mu
	log   atomic.Pointer[slog.Logger] // of the last communicator that took the set
}

// armed is a rule in a set. The set's lock guards its counts and its dice.
type armed struct {
	Rule
	off         atomic.Bool // it has been disarmed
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

// Call is something that a transport does, which a rule may strike.
type Call struct {
	Transport        kind.Kind
	Fault            string // the one fault that can strike it; or empty for a send, which a reset, a stall or a delay can
	Rank, Peer, Rail int
}

// Consult counts a call for every rule that selects it. Of the rules that are then due, the first strikes.
func (s *Set) Consult(call Call, log *slog.Logger) (strike Strike) {
	if !s.any.Load() {
		return Strike{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range s.rules {
		if a.off.Load() || !a.selects(call) {
			continue
		}
		a.calls++
		due := (!a.random || a.dice.Float64() < a.probability) && a.calls >= a.nth && a.hits < a.budget()
		if !due || strike.rule != nil {
			continue
		}
		a.hits++
		if a.hits&(a.hits-1) == 0 { // at powers of two
			// A handler may block, and the caller may hold locks.
			go log.Warn("tutti: injecting a fault", "rule", a.String(), "rank", call.Rank, "hits", a.hits)
		}
		strike = Strike{a.fault, a, time.Now()}
	}
	return strike
}

// Strike is a fault that has struck a call. The zero Strike is none.
type Strike struct {
	Fault string
	rule  *armed // nil once the strike has passed
	began time.Time
}

// Duration returns how long a stall or a delay lasts, or 0 if it does not pass by itself.
func (s *Strike) Duration() time.Duration {
	if s.rule == nil {
		return 0
	}
	return s.rule.duration
}

// Code returns the errno of a post, or the status of a completion. The default, 12, is both ENOMEM and IBV_WC_RETRY_EXC_ERR.
func (s *Strike) Code() int { return int(cmp.Or(s.rule.errno, s.rule.status, 12)) }

// Idle reports whether a poll fails even if nothing has completed.
func (s *Strike) Idle() bool { return s.rule.idle }

// Holds reports whether the strike is a stall or a delay that has not passed.
func (s *Strike) Holds() bool {
	if s.rule == nil {
		return false
	}
	if s.Fault == Reset || s.rule.off.Load() || s.rule.duration > 0 && time.Since(s.began) >= s.rule.duration {
		s.rule = nil
	}
	return s.rule != nil
}
