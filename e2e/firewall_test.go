package e2e

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// verdicts are what a firewall may do with a packet. To a rank that dials, both kinds of rejection are a refusal.
var verdicts = map[string]string{"drop": "drop", "reset": "reject with tcp reset", "icmp": "reject"}

func (h host) nft(rules string) {
	h.t.Helper()
	need.Program(h.t, "nft")
	cmd := exec.Command("nsenter", append(h.enter()[1:], "nft", "-f", "-")...)
	cmd.Stdin = strings.NewReader(rules)
	if output, err := cmd.CombinedOutput(); err != nil {
		h.t.Fatalf("nft %q: %v: %s", rules, err, output)
	}
}

// firewall gives a verdict on all TCP that crosses one of a host's devices, either way. It lets its own resets pass.
func (h host) firewall(device, verdict string) (remove func()) {
	h.t.Helper()
	h.nft(fmt.Sprintf(`table inet wall {
		chain in { type filter hook input priority 0; iifname %[1]s tcp flags & rst == 0 %[2]s; }
		chain out { type filter hook output priority 0; oifname %[1]s oifname != lo tcp flags & rst == 0 %[2]s; }
	}`+"\n", device, verdict))
	return func() { h.nft("delete table inet wall\n") }
}

func TestAFirewallThatRejectsLeavesExactlyOneSideRunning(t *testing.T) {
	for _, name := range []string{"reset", "icmp"} {
		for _, c := range []struct {
			first, second int
			losers        []int
		}{{1, 1, []int{1}}, {2, 2, []int{2, 3}}, {1, 3, []int{0}}} {
			t.Run(fmt.Sprintf("%s/%d+%d", name, c.first, c.second), func(t *testing.T) {
				t.Parallel()
				hosts := cabledHosts(t)
				j := slices.Concat(hosts[0].spawn(c.first, silenceSetting), hosts[1].spawn(c.second, silenceSetting)).init().verify()
				heal := hosts[0].firewall("eth0", verdicts[name])
				minority, _ := j.only(func(rank int) bool { return slices.Contains(c.losers, rank) })
				minority.tell(order{Do: "repair", Time: 3 * silence})
				majority := j.repair(c.losers...)
				minority.fail("deadline")
				heal()
				minority.refuse(order{Do: "repair"}, "evicted")
				majority.verify()
			})
		}
	}
}

func TestOneRankOfFourGoesOnWhenTheRestAreKilledOnAnotherHost(t *testing.T) {
	for _, outage := range []string{"", "reset", "drop"} {
		t.Run("after an outage of "+outage, func(t *testing.T) {
			t.Parallel()
			hosts := cabledHosts(t)
			j := slices.Concat(hosts[0].spawn(3), hosts[1].spawn(1)).keepWarnings().init().verify()
			if outage != "" {
				heal := hosts[0].firewall("eth0", verdicts[outage])
				time.Sleep(1500 * time.Millisecond) // which is long enough for heartbeats to look for another connection
				heal()
				j.verify().agree(true, true)
				j.stayBusy(time.Second) // in which they renew their lifelines; nothing tells a user when
			}
			killed := time.Now()
			j[:3].signal(syscall.SIGKILL)
			if j.repair(0, 1, 2); time.Since(killed) > 2*time.Second {
				t.Errorf("it took %v", time.Since(killed))
			}
		})
	}
}

func TestARankThatShrinkExcludedDoesNotGoOnAloneWhenItHearsNoMore(t *testing.T) {
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for name, after := range map[string]func(hosts [2]host, shrinker *process){
		"it is cut off":            func(hosts [2]host, _ *process) { hosts[0].firewall("eth0", verdicts["drop"]) },
		"the other does not close": func(_ [2]host, shrinker *process) { shrinker.signal(syscall.SIGKILL) },
	} {
		tests[name] = func(t *testing.T) {
			hosts := cabledHosts(t)
			j := slices.Concat(hosts[0].spawn(1), hosts[1].spawn(1)).keepWarnings().init()
			j.shrink(0)
			after(hosts, j[1])
			j[:1].refuse(order{Do: "repair"}, "evicted")
		}
	}
	together(t, tests)
}

func TestShrinkWaitsForAFirewallToStopRejecting(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(1), hosts[1].spawn(1)).keepWarnings().init()
	heal := hosts[0].firewall("eth0", verdicts["reset"])
	j.tell(order{Do: "shrink"})
	j.stayBusy(time.Second)
	heal()
	j.succeed()
	j.verify()
}

func TestALinkThatFailsWhileHeartbeatsPassDoesNotWaitForTheSilenceLimit(t *testing.T) {
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for rule, words := range map[string]string{
		"ip length > 1400 drop":                              "link",
		"tcp flags & (syn|ack) == syn reject with tcp reset": "connection refused",
	} {
		tests[rule] = func(t *testing.T) {
			hosts := cabledHosts(t)
			j := slices.Concat(hosts[0].spawn(1), hosts[1].spawn(1)).keepWarnings().init()
			for _, h := range hosts {
				h.nft("table inet wall {\nchain in { type filter hook input priority 0; " + rule + "; }\n}\n")
			}
			for _, r := range j.refuse(order{Do: "sum", Count: 100_000}, "cannot be reached", words) {
				if !strings.Contains(r.Warnings, "nothing gets through a link") {
					t.Errorf("got the warnings %q", r.Warnings)
				}
			}
		}
	}
	together(t, tests)
}
