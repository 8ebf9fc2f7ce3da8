// Package inject decides which calls of a transport a rehearsed fault strikes.
// Package fault is its public face.
package inject

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// The transports.
const (
	TCP  = "tcp"
	Shm  = "shm"
	RDMA = "rdma"
)

// The kinds of fault.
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

// Rule is comparable. Its fields are hidden, so that a public type can be defined by it.
type Rule struct {
	transport, kind  string
	duration         time.Duration
	rank, peer, rail choice
	errno, status    int64
	idle             bool
	nth, times       int64
	random           bool
	probability      float64
	seed             uint64
	bad              string // what is wrong with how it was made
}

// NewRule returns a rule that strikes every call.
func NewRule(transport, kind string, duration time.Duration) Rule {
	return Rule{transport: transport, kind: kind, duration: duration}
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
		r.bad = cmp.Or(r.bad, fmt.Sprintf("%q is none of for, rank, peer, rail, nth, p, seed, times, errno, status and idle", key))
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

func (r Rule) check() error {
	posts := r.kind == PostSend || r.kind == PostRecv
	verbs := r.transport == RDMA && (posts || r.kind == Poll)
	switch {
	case !verbs && (!slices.Contains([]string{TCP, Shm, RDMA}, r.transport) || !slices.Contains([]string{Reset, Stall, Delay, Refuse}, r.kind)):
		return errors.New("want tcp, shm or rdma, a dot, and reset, stall, delay or refuse; or rdma.post-send, rdma.post-recv or rdma.poll")
	case r.bad != "":
		return errors.New(r.bad)
	case r.duration < 0 || r.kind == Delay && r.duration == 0:
		return errors.New("it needs a positive duration, as in for=20ms")
	case r.duration > 0 && r.kind != Delay && r.kind != Stall:
		return errors.New("only a stall or a delay has a duration")
	case r.rail.given && !verbs && (r.transport != RDMA || r.kind != Refuse):
		return errors.New("only an RDMA post, poll or refusal has a rail")
	case r.errno != 0 && !posts || (r.status != 0 || r.idle) && r.kind != Poll:
		return errors.New("only a post has an errno, and only a poll has a status or is idle")
	case r.seed != 0 && !r.random:
		return errors.New("a seed needs a probability, as in p=0.01")
	}
	return nil
}

func (r Rule) String() string {
	text := r.transport + "." + r.kind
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
