package e2e

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestAgentsLinkPastContainerBridges(t *testing.T) {
	for name, c := range map[string]struct {
		addresses [2]string
		bridges   int
		bridge    string // in which B stands for the bridge's number
	}{
		"the same bridge":       {[2]string{v4, v4}, 1, "172.B.0.1/16"},
		"bridges of one subnet": {[2]string{v4, v4}, 1, "172.B.0.N/16"},
		"IPv6 only, and both":   {[2]string{v6, v4 + " " + v6}, 1, "172.B.0.1/16 fd00::1/64"},
		"too many to list":      {[2]string{v4, v4}, 15, "172.B.0.1/16"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hosts := [2]host{newHost(t), newHost(t)}
			for i, h := range hosts {
				for b := range c.bridges { // made first, so that they are listed first
					h.ip(fmt.Sprintf("link add docker%d type bridge", b))
					h.bringUp(fmt.Sprint("docker", b), strings.ReplaceAll(c.bridge, "B", fmt.Sprint(17+b)), i+1)
				}
			}
			hosts[0].connect(hosts[1], "eth0")
			for i, h := range hosts {
				h.bringUp("eth0", c.addresses[i], i+1)
			}
			// The neighbour has the far agent's port, so a dial to the bridge does get an answer.
			const ports = "TUTTI_PORT_RANGE=20000-20009"
			neighbour, near, far := hosts[0].startAgent(":0", ports), hosts[0].startAgent(":0", ports), hosts[1].startAgent(":0", ports)
			near.do("exchange", far)
			peers := far.do("exchange", near).Peers
			if !slices.Equal(peers, []string{near.handle.Peer()}) {
				t.Errorf("the far agent is linked to %q, want %q", peers, near.handle.Peer())
			}
			far.do("exchange", neighbour)
			near.do("exchange", neighbour)
			text, err := far.handle.MarshalText()
			must(t, err)
			if len(text) >= 640 {
				t.Errorf("a handle of %d bytes does not fit in C's", len(text))
			}

			far.kill()
			if !near.try("await the unlink", far).Stale {
				t.Error("the death went unnoticed")
			}
			shared := !strings.Contains(c.bridge, "N")
			if shared && near.try("link", far).Err == "" {
				t.Error("the neighbour was taken for the far agent")
			}
			again := hosts[1].startAgent(far.handle.Peer())
			if again.handle.Peer() != far.handle.Peer() {
				t.Errorf("an agent that listens at %s has the address %s", far.handle.Peer(), again.handle.Peer())
			}
			near.do("exchange", again)
		})
	}
}

// An agentOutage cuts two hosts apart, or stops the second one's agent. It returns what ends that.
type agentOutage func(hosts [2]host, second *agentProcess) (heal func())

func agentBehindFirewall(verdict string) agentOutage {
	return func(hosts [2]host, _ *agentProcess) func() { return hosts[1].firewall("eth0", verdicts[verdict]) }
}

func stopAgent(_ [2]host, second *agentProcess) func() {
	signalChild(second.t, second.cmd, syscall.SIGSTOP)
	return func() { signalChild(second.t, second.cmd, syscall.SIGCONT) }
}

const stopOnOneHost = "stop on one host"

var agentOutages = map[string]agentOutage{
	"stop":        stopAgent,
	stopOnOneHost: stopAgent,
	"drop":        agentBehindFirewall("drop"),
	"reset":       agentBehindFirewall("reset"),
	"ICMP":        agentBehindFirewall("icmp"),
	"link down": func(hosts [2]host, _ *agentProcess) func() {
		hosts[1].ip("link set eth0 down")
		return func() { hosts[1].ip("link set eth0 up") }
	},
}

// inEachOutage runs a test on two linked agents for each kind of outage. They all run at once, since they mostly wait.
func inEachOutage(t *testing.T, setting string, test func(t *testing.T, a, b *agentProcess, begin func() (heal func()))) {
	need.Program(t, "nft")
	var all sync.WaitGroup
	for name, outage := range agentOutages {
		all.Go(func() {
			t.Run(name, func(t *testing.T) {
				hosts := cabledHosts(t)
				if name == stopOnOneHost {
					hosts[1] = hosts[0]
				}
				a, b := hosts[0].startAgent(":0", setting), hosts[1].startAgent(":0", setting)
				a.do("exchange", b)
				test(t, a, b, func() func() { return outage(hosts, b) })
			})
		})
	}
	all.Wait()
}

func TestAgentsRideOutAnOutageOfFourFifthsOfTheLimit(t *testing.T) {
	for setting, limit := range map[string]time.Duration{"": 10 * time.Second, "3s": 3 * time.Second} {
		t.Run(limit.String(), func(t *testing.T) {
			if testing.Short() && setting == "" {
				t.Skip("it waits for long")
			}
			t.Parallel()
			inEachOutage(t, "TUTTI_SILENCE_LIMIT="+setting, func(t *testing.T, a, b *agentProcess, begin func() func()) {
				a.do("start traffic", b)
				began := time.Now()
				heal := begin()
				time.Sleep(limit*4/5 - time.Since(began))
				heal()
				a.do("stop traffic", b)
				b.do("exchange", a)
				r := a.do("exchange", b)
				if r.Links != 1 {
					t.Errorf("it took %d links", r.Links)
				}
				named := len(r.Warnings) == 1 && strings.Contains(r.Warnings[0], "suspected") && strings.Contains(r.Warnings[0], b.handle.Peer())
				if setting == "" && !named {
					t.Errorf("got %q, want one warning that names the peer", r.Warnings)
				}
				// Only proof of a death makes handles stale, and the silence limit does not.
				killed := time.Now()
				b.kill()
				r = a.try("await the unlink", b)
				t.Logf("%v after the kill: %s", r.At.Sub(killed), r.Err)
				if !r.Stale {
					t.Error("the death went unnoticed")
				}
			})
		})
	}
}

func TestAnAgentThatIsCutOffFailsAtTheLimitAndIsNotTakenForDead(t *testing.T) {
	t.Parallel()
	const limit = 2 * time.Second
	inEachOutage(t, fmt.Sprint("TUTTI_SILENCE_LIMIT=", limit), func(t *testing.T, a, b *agentProcess, begin func() func()) {
		began := time.Now()
		heal := begin()
		r := a.try("await the unlink", b)
		if r.Stale || !strings.Contains(r.Err, "silent") || r.At.Sub(began) < limit {
			t.Errorf("after %v: %s", r.At.Sub(began), r.Err)
		}
		heal()
		b.try("await the unlink", a)
		a.do("exchange", b)
	})
}

func TestAnAgentsDeathIsKnownAtBothEndsOfALinkUnderTLS(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	start := func(h host) *agentProcess { return h.startAgent(":0", "TUTTI_TLS=on", "TUTTI_SILENCE_LIMIT=10m") }
	survivor, dialer, dialed := start(hosts[0]), start(hosts[1]), start(hosts[1])
	dialer.do("exchange", survivor)
	survivor.do("exchange", dialed)
	for _, victim := range []*agentProcess{dialer, dialed} {
		victim.kill()
		r := survivor.try("await the unlink", victim)
		if !r.Stale {
			t.Errorf("got %q", r.Err)
		}
	}
}

func TestAnAgentThatIsReplacedDuringAnOutageIsFoundOutWhenThatEnds(t *testing.T) {
	t.Parallel()
	need.Program(t, "nft")
	const setting = "TUTTI_SILENCE_LIMIT=10m"
	hosts := cabledHosts(t)
	a, b := hosts[0].startAgent(":0", setting), hosts[1].startAgent(":0", setting)
	a.do("exchange", b)
	heal := agentOutages["reset"](hosts, b)
	b.kill() // and the firewall keeps that from the other
	next := hosts[1].startAgent(b.handle.Peer(), setting)
	heal()
	r := a.try("await the unlink", b)
	if !r.Stale {
		t.Errorf("got %q", r.Err)
	}
	a.do("exchange", next)
}
