// Package rule is the rules of fault injection: their text, and which calls they strike. docs/faults.md describes them.
// Package inject carries out what is decided here, and package fault is the public face of both.
//
// It imports only the leaves parse and kind, so that settings can read TUTTI_FAULTS without importing a transport.
// A Rule is a value, and a Set is safe for concurrent use.
package rule

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/parse"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// The faults, as rules spell them. The last three are only for RDMA.
const (
	Reset  = "reset"
	Stall  = "stall"
	Delay  = "delay"
	Refuse = "refuse"

	PostSend = "post-send"
	PostRecv = "post-recv"
	Poll     = "poll"
)

// choice selects one rank or rail, or any.
type choice struct {
	given  bool
	number int
}

func (c choice) takes(number int) bool { return !c.given || c.number == number }

// Rule is a fault and the calls that it strikes. It is comparable.
// Its fields are unexported, so that the public fault.Rule can be defined by it.
type Rule struct {
	transport, fault string
	duration         time.Duration
	rank, peer, rail choice
	errno, status    int64
	idle             bool
	nth, times       int64
	random           bool
	probability      float64
	seed             uint64
	bad              string // the first mistake in making it, which check reports
}

// New returns a rule that strikes every call.
func New(transport, fault string, duration time.Duration) Rule {
	return Rule{transport: transport, fault: fault, duration: duration}
}

// With returns the rule with one key of the text form set. An empty value leaves the key as it was.
func (r Rule) With(key, value string) Rule {
	changed := r
	var err error
	switch key {
	case "rank":
		changed.rank, err = parseChoice(value)
	case "peer":
		changed.peer, err = parseChoice(value)
	case "rail":
		changed.rail, err = parseChoice(value)
	case "errno":
		changed.errno, err = parseCode(value)
	case "status":
		changed.status, err = parseCode(value)
	case "idle":
		changed.idle, err = parse.Bool(value)
	case "nth":
		changed.nth, err = parseCount(value)
	case "times":
		changed.times, err = parseCount(value)
	case "seed":
		changed.seed, err = parseSeed(value)
	case "for":
		changed.duration, err = parse.Duration(value, time.Nanosecond)
	case "p":
		changed.random = true
		changed.probability, err = parseProbability(value)
	default:
		const keys = "for, rank, peer, rail, nth, p, seed, times, errno, status and idle"
		r.bad = cmp.Or(r.bad, fmt.Sprintf("%q is none of %s", key, keys))
		return r
	}
	if value == "" {
		return r
	}
	if err != nil {
		changed.bad = cmp.Or(r.bad, fmt.Sprintf("%s is %q: %v", key, value, err))
	}
	return changed
}

// check says why a rule cannot be armed, or returns nil.
func (r Rule) check() error {
	posts := r.fault == PostSend || r.fault == PostRecv
	transport := kind.Named(r.transport)
	verbs := transport == kind.RDMA && (posts || r.fault == Poll)
	switch {
	case !verbs && (transport == 0 || !slices.Contains([]string{Reset, Stall, Delay, Refuse}, r.fault)):
		return errors.New("want tcp, shm or rdma, a dot, and reset, stall, delay or refuse; " +
			"or rdma.post-send, rdma.post-recv or rdma.poll")
	case r.bad != "":
		return errors.New(r.bad)
	case r.duration < 0 || r.fault == Delay && r.duration == 0:
		return errors.New("it needs a positive duration, as in for=20ms")
	case r.duration > 0 && r.fault != Delay && r.fault != Stall:
		return errors.New("only a stall or a delay has a duration")
	case r.rail.given && !verbs && (transport != kind.RDMA || r.fault != Refuse):
		return errors.New("only an RDMA post, poll or refusal has a rail")
	case r.errno != 0 && !posts || (r.status != 0 || r.idle) && r.fault != Poll:
		return errors.New("only a post has an errno, and only a poll has a status or is idle")
	case r.seed != 0 && !r.random:
		return errors.New("a seed needs a probability, as in p=0.01")
	}
	return nil
}

// String returns the text that Parse reads as r.
func (r Rule) String() string {
	text := r.transport + "." + r.fault
	add := func(given bool, key string, value any) {
		if given {
			text += fmt.Sprintf(" %s=%v", key, value)
		}
	}
	add(r.duration != 0, "for", r.duration)
	add(r.errno != 0, "errno", r.errno)
	add(r.status != 0, "status", r.status)
	add(r.idle, "idle", r.idle)
	add(r.rank.given, "rank", r.rank.number)
	add(r.peer.given, "peer", r.peer.number)
	add(r.rail.given, "rail", r.rail.number)
	add(r.nth != 0, "nth", r.nth)
	add(r.random, "p", r.probability)
	add(r.seed != 0, "seed", r.seed)
	add(r.times != 0, "times", r.times)
	return text
}

// selects reports whether the rule counts a call.
func (r Rule) selects(c Call) bool {
	fault := r.fault == c.Fault || c.Fault == "" && (r.fault == Reset || r.fault == Stall || r.fault == Delay)
	return fault && r.transport == c.Transport.String() && r.rank.takes(c.Rank) && r.peer.takes(c.Peer) && r.rail.takes(c.Rail)
}

// budget returns the most calls that the rule strikes.
func (r Rule) budget() int64 {
	switch {
	case r.times > 0:
		return r.times
	case r.nth > 0 && !r.random:
		return 1
	}
	return math.MaxInt64
}
