package fault_test

import (
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

func TestRulesPrintAsTheyParse(t *testing.T) {
	for text, rule := range map[string]fault.Rule{
		"tcp.reset":                         fault.Reset(fault.TCP),
		"tcp.stall rank=0 peer=3 nth=7":     fault.Stall(fault.TCP, 0).Nth(7).Peer(3).Rank(0),
		"shm.delay for=1.5ms p=0.01 seed=9": fault.Delay(fault.Shm, 1500*time.Microsecond).Probability(0.01, 9),
		"rdma.post-recv errno=5 rail=1":     fault.PostRecv(5).Rail(1),
		"rdma.poll status=10 idle=true":     fault.Poll(10).Idle(),
		"shm.refuse p=0 times=2":            fault.Refuse(fault.Shm).Times(2).Probability(0, 0),
	} {
		sloppy := "\r\n " + strings.ToUpper(strings.NewReplacer("=", " = ", " ", ", ").Replace(text)) + " ;"
		if got, err := fault.Parse(text + ";" + sloppy); rule.String() != text || !slices.Equal(got, []fault.Rule{rule, rule}) {
			t.Errorf("%v prints as %q, and parses as %v, %v", text, rule, got, err)
		}
	}
}

func TestBadRulesSayWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		"reset": "want tcp, shm", "udp.reset": "want tcp, shm", "tcp.explode": "want tcp, shm",
		"tcp.delay": "for=20ms", "tcp.stall for=-1s": "a duration", "tcp.reset for=1s": "only a stall",
		"tcp.reset rank=-1": "from 0", "tcp.reset nth=0": "from 1", "tcp.reset p=2": "probability", "tcp.reset p=nan": "probability",
		"tcp.poll": "want tcp, shm", "tcp.reset rail=0": "has a rail", "rdma.poll errno=1": "only a post", "rdma.poll status=0": "from 1",
		"tcp.reset seed=1": "needs a probability", "tcp.reset rnak=1": `"rnak"`, "tcp.reset rank": "key=value", "tcp.reset tcp.stall": "key=value",
	} {
		if _, err := fault.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
	var set fault.Set
	for _, bad := range []fault.Rule{{}, fault.Reset(fault.TCP).Nth(0), fault.Delay(fault.TCP, 0)} {
		if set.Arm(fault.Reset(fault.TCP), bad) == nil || struck(&set, 0, 1) != nil {
			t.Errorf("%v was armed, or the rule beside it", bad)
		}
	}
}

// struck returns which of twenty TCP frames from a rank to a peer are struck.
func struck(set *fault.Set, rank, peer int) (calls []int) {
	frame := rule.Call{Transport: kind.TCP, Rank: rank, Peer: peer}
	for call := 1; call <= 20; call++ {
		if (*rule.Set)(set).Consult(frame, slog.New(slog.DiscardHandler)).Fault != "" {
			calls = append(calls, call)
		}
	}
	return calls
}

func TestRulesChooseTheirCallsAndCountTheirHits(t *testing.T) {
	reset := fault.Reset(fault.TCP)
	for rule, want := range map[fault.Rule][]int{
		reset.Nth(3): {3}, reset.Nth(3).Times(2): {3, 4}, reset.Times(1).Rank(4).Peer(5): {1}, reset.Nth(19).Probability(1, 0): {19, 20},
		reset.Rank(5): nil, reset.Peer(4): nil, fault.Reset(fault.Shm): nil, fault.Refuse(fault.TCP): nil,
	} {
		var set fault.Set
		if err := set.Arm(rule); err != nil {
			t.Fatal(err)
		}
		if got := struck(&set, 4, 5); !slices.Equal(got, want) || set.Hits(rule) != len(want) {
			t.Errorf("%v struck %v with %d hits, want %v", rule, got, set.Hits(rule), want)
		}
		set.Disarm()
		if struck(&set, 4, 5) != nil || set.Hits(rule) != len(want) {
			t.Errorf("%v struck, or lost its count, once disarmed", rule)
		}
	}
	var set fault.Set
	draw := func(seed uint64) []int {
		set.Disarm()
		_ = set.Arm(reset.Probability(0.5, seed)) // or nothing would be struck
		return struck(&set, 0, 1)
	}
	if first := draw(1); len(first) == 0 || !slices.Equal(first, draw(1)) || slices.Equal(first, draw(2)) {
		t.Error("the seed does not decide the calls")
	}
}

func TestValuesFollowTheRulesOfSettings(t *testing.T) {
	for want, spellings := range map[string]string{
		"tcp.delay for=2ms rank=1": "tcp.delay for=2 ms rank=1|TCP . Delay,for = 2 MS,rank = 1,|tcp.delay for=0.002 rank=1|tcp.delay rank=1 for=2e-3",
		"tcp.stall for=2s":         "tcp.stall for=2|tcp.stall for=1s 1000ms|\ufefftcp.stall\tfor=2\u00a0s\r\n|tcp.stall rank= for=2 p=",
		"rdma.poll idle=true":      "rdma.poll idle=on|rdma.poll idle=Yes|rdma.poll idle=1",
		"rdma.poll":                "rdma.poll idle=off|rdma.poll idle=no|rdma.poll idle=|\r,\rrdma.poll",
		"tcp.reset nth=1048576":    "tcp.reset nth=1M|tcp.reset nth=1 MiB",
	} {
		for text := range strings.SplitSeq(spellings, "|") {
			if got, err := fault.Parse(text); len(got) != 1 || got[0].String() != want {
				t.Errorf("%q gave %v, %v; want %s", text, got, err, want)
			}
		}
	}
	for _, unclear := range []string{"for=1,5s", "for=2ms tcp.reset", "rank=1,2", "rank=1 2", "p=0,5", "nth=1,000", "nth=1.5", "rnak="} {
		if got, err := fault.Parse("tcp.stall " + unclear); err == nil {
			t.Errorf("%q was read as %v", unclear, got)
		}
	}
}
