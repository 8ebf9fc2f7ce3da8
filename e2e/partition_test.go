package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// partitioned returns a job on two hosts that have just lost touch, and what heals them.
func partitioned(t *testing.T, first, second int) (j job, heal func()) {
	hosts := cabledHosts(t)
	j = slices.Concat(hosts[0].spawn(first, silenceSetting), hosts[1].spawn(second, silenceSetting)).init().verify()
	hosts[0].ip("link set eth0 down")
	return j, func() { hosts[0].ip("link set eth0 up") }
}

func TestAPartitionLeavesExactlyOneSideRunning(t *testing.T) {
	for _, c := range []struct {
		first, second int
		losers        []int
	}{{2, 3, []int{0, 1}}, {2, 2, []int{2, 3}}, {1, 1, []int{1}}} {
		t.Run(fmt.Sprintf("%d+%d", c.first, c.second), func(t *testing.T) {
			t.Parallel()
			j, heal := partitioned(t, c.first, c.second)
			minority, _ := j.only(func(rank int) bool { return slices.Contains(c.losers, rank) })
			minority.tell(order{Do: "agree", Yes: true, Time: 2 * silence})
			majority := j.repair(c.losers...)
			majority.do(order{Do: "close", OnParent: true})
			minority.fail("deadline")
			for _, r := range minority.refuse(order{Do: "repair", Time: silence}, "deadline") {
				if len(r.Absent) != len(majority) {
					t.Errorf("got %q, want the other side absent", r.Err)
				}
			}
			heal()
			minority.refuse(order{Do: "repair"}, "evicted")
			majority.verify().grow(minority...)
		})
	}
}

func TestAMinorityCarriesOnIfTheNetworkHealsFirst(t *testing.T) {
	t.Parallel()
	j, heal := partitioned(t, 1, 2)
	j[0].tell(order{Do: "repair"})
	j[:1].stayBusy(2 * silence)
	heal()
	time.Sleep(3 * silence) // in which they redial; nothing tells a user when
	j[1:].do(order{Do: "repair"})
	j[:1].succeed()
	j.verify()
}

func TestAMinorityDoesNotTakeAMajorityThatHasFinishedForDead(t *testing.T) {
	t.Parallel()
	j, heal := partitioned(t, 1, 2)
	j.repair(0).do(order{Do: "close and exit"})
	heal()
	j[0].tell(order{Do: "repair", Time: 4 * silence})
	if r := j[0].hear(); r.Err == "" {
		t.Fatal("it went on alone")
	}
}

func TestTwoRanksThatCannotReachEachOtherDoNotKeepTheRestFromRepairing(t *testing.T) {
	t.Parallel()
	_, hosts := switchedHosts(t, 3)
	var j job
	for _, h := range hosts {
		j = append(j, h.spawn(1, silenceSetting)...)
	}
	j.init().verify()
	hosts[1].ip("route add blackhole 192.0.2.3/32")
	j.tell(order{Do: "repair"})
	j = slices.DeleteFunc(j, func(p *process) bool { return p.hear().Err != "" })
	if len(j) != 2 {
		t.Fatalf("%d ranks went on", len(j))
	}
	j.verify()
}
