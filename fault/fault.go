// Package fault injects faults into the transports, in any build, to rehearse their failures.
//
// A rule says what goes wrong, and chooses among a transport's calls. A call is a
// frame sent to a peer, or a round of a collective in shared memory; for [Refuse]
// it is an attempt to connect. Arm rules in a [Set], at any time, and give that to
// tutti.WithFaults; or write them in TUTTI_FAULTS, as [Parse] reads them.
package fault

import (
	"fmt"
	"strconv"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
)

// Transport is what a rule applies to.
type Transport string

// The transports.
const (
	TCP  Transport = "tcp"
	Shm  Transport = "shm"
	RDMA Transport = "rdma"
)

// Rule is a fault, and the calls that it strikes: all of them, until its methods narrow that. Rules are comparable.
type Rule rule.Rule

func newRule(t Transport, fault string, d time.Duration) Rule {
	return Rule(rule.New(string(t), fault, d))
}

// Reset breaks a connection, and loses what is in flight.
// A link between hosts recovers. In shared memory the communicator fails.
func Reset(t Transport) Rule { return newRule(t, rule.Reset, 0) }

// Stall silences a connection without an error, for d, or if that is 0 until the
// rule is disarmed. A link that is silent for long moves to a new connection.
func Stall(t Transport, d time.Duration) Rule { return newRule(t, rule.Stall, d) }

// Delay holds back what is sent for d, or until the link has moved to a new connection.
func Delay(t Transport, d time.Duration) Rule { return newRule(t, rule.Delay, d) }

// Refuse fails an attempt to connect. Over TCP a link tries again, and over RDMA it does without that rail.
// A host whose memory cannot be shared uses TCP.
func Refuse(t Transport) Rule { return newRule(t, rule.Refuse, 0) }

// PostSend has an RDMA adapter refuse a batch of writes.
func PostSend(errno syscall.Errno) Rule {
	return newRule(RDMA, rule.PostSend, 0).with("errno", int(errno))
}

// PostRecv has an RDMA adapter refuse a batch of receives.
func PostRecv(errno syscall.Errno) Rule {
	return newRule(RDMA, rule.PostRecv, 0).with("errno", int(errno))
}

// Poll gives the next completion after a batch of writes an ibv_wc_status, such as 12 for a peer that does not answer.
func Poll(status int) Rule { return newRule(RDMA, rule.Poll, 0).with("status", status) }

// Idle has a [Poll] make up a failed completion, if there is no real one.
func (r Rule) Idle() Rule { return r.with("idle", true) }

// Rail narrows an RDMA post, poll or refusal to one of the rank's active ports, from 0 in the order of their names.
func (r Rule) Rail(rail int) Rule { return r.with("rail", rail) }

func (r Rule) with(key string, value any) Rule {
	return Rule(rule.Rule(r).With(key, fmt.Sprint(value)))
}

// Rank narrows r to the calls that one rank makes.
func (r Rule) Rank(rank int) Rule { return r.with("rank", rank) }

// Peer narrows r to the calls that concern one other rank alone.
func (r Rule) Peer(rank int) Rule { return r.with("peer", rank) }

// Nth has r strike call number n, from 1. With [Rule.Times] or [Rule.Probability] it strikes from that call on.
func (r Rule) Nth(n int) Rule { return r.with("nth", n) }

// Probability has r strike each call by chance. One seed always picks the same numbers of calls.
func (r Rule) Probability(p float64, seed uint64) Rule {
	return r.with("p", strconv.FormatFloat(p, 'g', -1, 64)).with("seed", seed)
}

// Times has r strike at most n calls.
func (r Rule) Times(n int) Rule { return r.with("times", n) }

// String returns the text that [Parse] reads as r.
func (r Rule) String() string { return rule.Rule(r).String() }

// Parse reads rules that semicolons or newlines divide, such as
//
//	tcp.reset rank=1 peer=0 nth=100; shm.delay for=2ms p=0.01 seed=7 times=5
func Parse(text string) ([]Rule, error) {
	parsed, err := rule.Parse(text)
	if err != nil {
		return nil, fmt.Errorf("fault: %w", err)
	}
	rules := make([]Rule, len(parsed))
	for i, r := range parsed {
		rules[i] = Rule(r)
	}
	return rules, nil
}

// Set is the rules that some communicators obey, which count their calls
// together. The zero Set is empty, and it is safe for concurrent use.
type Set rule.Set

// Arm adds rules, or none if one is bad. A rule that was armed before starts afresh.
func (s *Set) Arm(rules ...Rule) error {
	inner := make([]rule.Rule, len(rules))
	for i, r := range rules {
		inner[i] = rule.Rule(r)
	}
	if err := (*rule.Set)(s).Arm(inner); err != nil {
		return fmt.Errorf("fault: %w", err)
	}
	return nil
}

// Disarm ends all rules. A stall that was to last until now passes within a second.
func (s *Set) Disarm() { (*rule.Set)(s).Disarm() }

// Hits returns how often a rule has struck since it was last armed.
func (s *Set) Hits(r Rule) int { return (*rule.Set)(s).Hits(rule.Rule(r)) }
