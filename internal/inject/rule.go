// Package inject decides which calls of a transport a rehearsed fault strikes.
// Package fault is its public face.
package inject

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The transports.
const (
	TCP = "tcp"
	Shm = "shm"
)

// The kinds of fault.
const (
	Reset  = "reset"
	Stall  = "stall"
	Delay  = "delay"
	Refuse = "refuse"
)

// choice selects one rank, or any.
type choice struct {
	given bool
	rank  int
}

func (c choice) takes(rank int) bool { return !c.given || c.rank == rank }

// Rule is comparable. Its fields are hidden, so that a public type can be defined by it.
type Rule struct {
	transport, kind string
	duration        time.Duration
	rank, peer      choice
	nth, times      int64
	random          bool
	probability     float64
	seed            uint64
	bad             string // what is wrong with how it was made
}

// NewRule returns a rule that strikes every call.
func NewRule(transport, kind string, duration time.Duration) Rule {
	return Rule{transport: transport, kind: kind, duration: duration}
}

// With returns the rule with one key of the text form set.
func (r Rule) With(key, value string) Rule {
	var err error
	number, notNumber := strconv.ParseInt(value, 10, 64)
	want := "a whole number from 1"
	switch key {
	case "rank", "peer":
		if want, err = "a rank", notNumber; key == "rank" {
			r.rank = choice{true, int(number)}
		} else {
			r.peer = choice{true, int(number)}
		}
		number++
	case "nth":
		r.nth, err = number, notNumber
	case "times":
		r.times, err = number, notNumber
	case "seed":
		r.seed, err = strconv.ParseUint(value, 10, 64)
		want, number = "a whole number", 1
	case "for":
		r.duration, err = time.ParseDuration(value)
		want, number = "a duration such as 20ms", int64(r.duration)
	case "p":
		r.probability, err = strconv.ParseFloat(value, 64)
		if r.random, want, number = true, "a probability from 0 to 1", 0; r.probability >= 0 && r.probability <= 1 {
			number = 1
		}
	default:
		r.bad = cmp.Or(r.bad, fmt.Sprintf("%q is none of for, rank, peer, nth, p, seed and times", key))
		return r
	}
	if err != nil || number < 1 {
		r.bad = cmp.Or(r.bad, fmt.Sprintf("%s is %q: want %s", key, value, want))
	}
	return r
}

func (r Rule) check() error {
	switch {
	case r.transport != TCP && r.transport != Shm || !slices.Contains([]string{Reset, Stall, Delay, Refuse}, r.kind):
		return errors.New("want tcp or shm, a dot, and reset, stall, delay or refuse")
	case r.bad != "":
		return errors.New(r.bad)
	case r.duration < 0 || r.kind == Delay && r.duration == 0:
		return errors.New("it needs a positive duration, as in for=20ms")
	case r.duration > 0 && r.kind != Delay && r.kind != Stall:
		return errors.New("only a stall or a delay has a duration")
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
	add(r.rank.given, "rank", r.rank.rank)
	add(r.peer.given, "peer", r.peer.rank)
	add(r.nth != 0, "nth", r.nth)
	add(r.random, "p", r.probability)
	add(r.seed != 0, "seed", r.seed)
	add(r.times != 0, "times", r.times)
	return text
}

// Parse reads rules that semicolons or newlines divide.
func Parse(text string) (rules []Rule, err error) {
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ';' || r == '\n' }) {
		words := strings.Fields(strings.NewReplacer("=", " = ", ",", " ").Replace(strings.ToLower(line)))
		if len(words) == 0 {
			continue
		}
		var r Rule
		r.transport, r.kind, _ = strings.Cut(words[0], ".")
		for setting := range slices.Chunk(words[1:], 3) {
			if len(setting) == 3 && setting[1] == "=" {
				r = r.With(setting[0], setting[2])
			} else {
				r.bad = cmp.Or(r.bad, fmt.Sprintf("want key=value at %q", setting[0]))
			}
		}
		if err := r.check(); err != nil {
			return nil, fmt.Errorf("in the rule %q: %w", strings.TrimSpace(line), err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}
