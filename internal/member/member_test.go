package member

import (
	"bytes"
	"flag"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/wire"
)

var (
	firstSeed = flag.Uint64("seed", 0, "the first seed to simulate")
	seeds     = flag.Uint64("seeds", 4000, "how many seeds to simulate")
)

func TestOneOutcomeAndProgressUnderFaults(t *testing.T) {
	count := *seeds
	if testing.Short() {
		count /= 20
	}
	decisions, evictions := 0, 0
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		w := newWorld(seed, nil)
		if err := w.run(); err != nil {
			t.Fatalf("replay with -seed %d -seeds 1: %v", seed, err)
		}
		decisions += len(w.outcomes)
		if slices.ContainsFunc(w.ranks, func(r *simulated) bool { return r.Evicted(r.Rank) }) {
			evictions++
		}
	}
	t.Logf("%d seeds: %d decisions, and %d runs in which a living rank was evicted", count, decisions, evictions)
}

func TestTheSimulatorCatchesPlantedFaults(t *testing.T) {
	if testing.Short() {
		return
	}
	for name, plant := range map[string]func(*Machine){
		"a tie goes to both sides": func(m *Machine) {
			m.isQuorum = func(ranks Set) bool { return m.majority(ranks) || 2*ranks.Count() >= m.Size }
		},
		"the silent count as gone": func(m *Machine) {
			m.isQuorum = func(ranks Set) bool { return m.majority(ranks.Union(setWhere(m.Size, m.Unresponsive))) }
		},
		"a refusal alone is a death": func(m *Machine) {
			m.provesDeath = func(n *neighbour) bool { return n.Refused && n.Theirs.Number != 0 || n.hungUpAndRefused() }
		},
		"a lifeline counts after it was revoked": func(m *Machine) {
			m.provesDeath = func(n *neighbour) bool { return n.Refused && n.confirmed.Number != 0 }
		},
		"a lifeline counts through a proxy": func(m *Machine) {
			m.isDirect = func(*neighbour) bool { return true }
		},
		"a rank does not wait for its witnesses": func(m *Machine) {
			m.isWitness = func(*neighbour) bool { return false }
		},
	} {
		var err error
		seed := uint64(0)
		for ; err == nil && seed < 100_000; seed++ {
			err = newWorld(seed, plant).run()
		}
		if t.Logf("%s: seed %d", name, seed-1); err == nil || !strings.Contains(err.Error(), "two outcomes") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func machines(size int) (all []*Machine) {
	for rank := range size {
		all = append(all, New(Config{Rank: rank, Size: size, Silence: silence, Interval: interval}, 1))
	}
	return all
}

func TestWatchingIsMutualAndOfLogarithmicDegree(t *testing.T) {
	for size, degree := range map[int]int{1: 0, 2: 1, 8: 7, 9: 8, 64: 13, 300: 20} {
		all := machines(size)
		for _, m := range all {
			watched := slices.Collect(m.Watched())
			if len(watched) != degree {
				t.Fatalf("rank %d of %d watches %v", m.Rank, size, watched)
			}
			for _, rank := range watched {
				if all[rank].find(m.Rank) == nil || m.DialsFirst(rank) == all[rank].DialsFirst(m.Rank) {
					t.Fatalf("of %d ranks, %d and %d do not make one connection", size, m.Rank, rank)
				}
			}
		}
	}
}

func TestOneOfAnyTwoRanksDialsTheOther(t *testing.T) {
	all := machines(21)
	for _, a := range all {
		for _, b := range all[:a.Rank] {
			neighbours := a.find(b.Rank) != nil
			if aDials, bDials := a.DialsFirst(b.Rank), b.DialsFirst(a.Rank); !aDials && !bDials || neighbours && aDials == bDials {
				t.Errorf("rank %d dials: %v, rank %d dials: %v", a.Rank, aDials, b.Rank, bDials)
			}
		}
		if !all[(a.Rank+len(all)-1)%len(all)].DialsFirst(a.Rank) {
			t.Errorf("rank %d is not dialed by the rank before it", a.Rank)
		}
	}
}

func TestMessagesSurviveTheWire(t *testing.T) {
	sent := Message{Lifeline: Lifeline{1, 2}, state: state{facts: facts{left: "a", dead: "b", excluded: "j", repairing: "c"}, suspicions: []suspicion{{3, 4}}}}
	sent.logs[Repair] = log{5, 6, "d", instance{"e", true, "f", 7, "g", 8, Outcome{true, "h"}, "i"}}
	var got Message
	if err := wire.Read(bytes.NewReader(wire.Append(nil, &sent)), &got); err != nil || !reflect.DeepEqual(got, sent) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestFoundersSettleTheFirstAgreementWithoutSilentNewcomers(t *testing.T) {
	m := machines(3)[0]
	m.Founders = 1
	m.Vote(1, Agreement, 1, true, "")
	for now := interval; now < 5*silence; now += interval {
		m.Observe(now, 1, Contact{Quiet: now})
		m.Observe(now, 2, Contact{Quiet: now})
		m.Tick(now)
		m.Vote(now, Agreement, 2, true, "")
	}
	first, decided := m.Outcome(Agreement, 1)
	if _, again := m.Outcome(Agreement, 2); !decided || first.Yes || again {
		t.Errorf("the first is %+v, decided: %v; the second is decided: %v", first, decided, again)
	}
}
