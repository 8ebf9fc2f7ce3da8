package status

import (
	"bytes"
	"encoding/json"
	"reflect"
	"testing"
)

func TestDiagnosisPassesOverRanksThatMerelyWait(t *testing.T) {
	in := func(collective uint64) Rank {
		return Rank{State: Busy, Collectives: collective, Pending: []Pending{{Collective: collective, Seconds: 1}}}
	}
	idle := func(after uint64) Rank { return Rank{State: Idle, Collectives: after} }
	with := func(peer int, sends bool) Rank {
		return Rank{State: Busy, Collectives: 4, Pending: []Pending{{Peer: &peer, Sends: sends, Seconds: 2}}}
	}
	inSubgroup := Rank{State: Idle, Collectives: 4, Elsewhere: &Elsewhere{Pending: Pending{Seconds: 1}}}
	for name, c := range map[string]struct {
		ranks []Rank
		want  *Stall
	}{
		"all are in a long collective":   {[]Rank{in(5), in(5)}, nil},
		"both ends of a long message":    {[]Rank{with(1, true), with(0, false)}, nil},
		"one is late":                    {[]Rank{in(5), idle(4), idle(5), {State: Gone}}, &Stall{Ranks: []int{1}, Waiting: 1, Seconds: 1}},
		"one is late for an earlier one": {[]Rank{in(6), in(5), idle(4)}, &Stall{Ranks: []int{2}, Waiting: 2, Seconds: 1}},
		"one is stopped":                 {[]Rank{in(5), {State: Silent}, in(5)}, &Stall{Ranks: []int{1}, Waiting: 2, Seconds: 1}},
		"a chain of messages":            {[]Rank{with(1, false), with(2, false), idle(4), idle(4)}, &Stall{Ranks: []int{2}, Waiting: 2, Seconds: 2}},
		"one waits in a subgroup":        {[]Rank{in(5), idle(4), inSubgroup}, &Stall{Ranks: []int{1}, Waiting: 1, Seconds: 1}},
		"two receives":                   {[]Rank{with(1, false), with(0, false)}, &Stall{Ranks: []int{0, 1}, Waiting: 2, Seconds: 2, Cycle: true}},
		"a receive for a collective":     {[]Rank{in(5), with(0, false), in(5)}, &Stall{Ranks: []int{1}, Waiting: 3, Seconds: 2, Cycle: true}},
	} {
		job := Communicator{Ranks: c.ranks}
		job.Diagnose()
		if !reflect.DeepEqual(job.Stall, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, job.Stall, c.want)
		}
	}
}

func FuzzReports(f *testing.F) {
	f.Add([]byte(`{"ranks":[{"collectives":2,"pending":[{"peer":7,"seconds":3},{"collective":2,"seconds":1}],"history":[{"ph":"X"}]},{"state":"silent"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var c Communicator
		if receive(bytes.NewReader(data), maxReport, &c) != nil {
			return
		}
		c.Diagnose()
		var trace bytes.Buffer
		if err := WriteTrace(&trace, []Communicator{c}); err != nil || !json.Valid(trace.Bytes()) {
			t.Errorf("got %v and %s", err, &trace)
		}
	})
}
