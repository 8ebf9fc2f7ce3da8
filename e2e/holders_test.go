package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

const memberSecret = "TUTTI_SECRET=s"

func TestNewcomersDoNotOutvoteTheLastHolderOfTheState(t *testing.T) {
	t.Parallel()
	source := startMember(t, memberSecret, silenceSetting, "-min=2", "-gate=5", "-hang")
	join := "TUTTI_JOIN=" + doorOf(source)
	holder := startMember(t, memberSecret, silenceSetting, join)
	source.says("at the gate", 1)
	newcomers := []*program{startMember(t, memberSecret, silenceSetting, join), startMember(t, memberSecret, silenceSetting, join)}
	hasJoinRequests(source, 2)
	time.Sleep(silence / 2) // for their handshakes, so that both are admitted at once
	signalAll(syscall.SIGUSR2, source)
	source.says("saving", 1)
	signalAll(syscall.SIGSTOP, holder)
	source.kill()
	time.Sleep(10 * silence) // longer than a newcomer tries doors that it has never seen open
	signalAll(syscall.SIGCONT, holder)
	hasMembers(3, append(newcomers, holder)...)
	for _, p := range newcomers {
		if first := appliedBy(takesSteps(p, 1))[0]; first < 5 {
			t.Errorf("a newcomer went on from step %d", first)
		}
	}
}

func TestAMemberWithoutAMajoritySaysWhyItWaits(t *testing.T) {
	t.Parallel()
	first := startMember(t, memberSecret, silenceSetting)
	second := startMember(t, memberSecret, silenceSetting, "TUTTI_JOIN="+doorOf(first))
	hasMembers(2, first, second)
	signalAll(syscall.SIGSTOP, first)
	second.says("until a majority of its members answers", 1)
	signalAll(syscall.SIGCONT, first)
	takesSteps(second, 5)
}

func TestTheLastMemberHandsTheStateToASpare(t *testing.T) {
	for name, c := range map[string]struct {
		members int
		leave   syscall.Signal
	}{
		"one closes":          {1, syscall.SIGUSR1},
		"two close at once":   {2, syscall.SIGUSR1},
		"one's context ends":  {1, syscall.SIGTERM},
		"three's contexts do": {3, syscall.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			members := []*program{startMember(t, memberSecret, fmt.Sprint("-max=", c.members))}
			join := "TUTTI_JOIN=" + doorOf(members[0])
			for len(members) < c.members {
				members = append(members, startMember(t, memberSecret, join))
			}
			hasMembers(c.members, members...)
			spare := startMember(t, memberSecret, join)
			hasJoinRequests(members[0], 1)
			takesSteps(members[0], 10)
			signalAll(c.leave, members...)
			last := 0
			for _, p := range members {
				if exits(p) != (c.leave == syscall.SIGUSR1) {
					t.Errorf("got %s", p)
				}
				last = slices.Max(append(appliedBy(p), last))
			}
			// It may have had a place before the last member left, but no step is lost or done anew.
			steps := appliedBy(takesSteps(spare, 20))
			if steps[0] < 10 || steps[0] > last+1 || strings.Contains(spare.String(), "members at step 0") {
				t.Errorf("the members applied step %d last, and the spare began at %d", last, steps[0])
			}
		})
	}
}

func TestSparesOfAFinishedJobTakeNoStep(t *testing.T) {
	t.Parallel()
	_, place := newPlace(t)
	member := startMember(t, place, "-max=1", "-gate=5", "-steps=20").says("at the gate", 1)
	spares := []*program{startMember(t, place, "-steps=20"), startMember(t, place, "-steps=20")}
	hasJoinRequests(member, 2)
	signalAll(syscall.SIGUSR2, member)
	member.finish()
	for _, p := range spares {
		exits(p)
		knows := strings.Contains(p.String(), "closing at step 20") || strings.Contains(p.String(), "the job is over")
		if !knows || len(appliedBy(p)) > 0 {
			t.Errorf("got %s", p)
		}
	}
	failsWith(startMember(t, place), "the job is over")
}

func TestAnElasticGroupRidesOutEightSeconds(t *testing.T) {
	const outage = 8 * time.Second // 80% of the default limit
	for _, cause := range []string{"pause", "drop", "reject"} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			hosts := cabledHosts(t)
			first := hosts[0].startMember(memberSecret, "-max=2")
			join := "TUTTI_JOIN=" + doorOf(first)
			second := hosts[1].startMember(memberSecret, join)
			hasMembers(2, first, second)
			spare := hosts[1].startMember(memberSecret, join)
			hasJoinRequests(first, 1)

			resume := func() { signalAll(syscall.SIGCONT, first) }
			if cause == "pause" {
				signalAll(syscall.SIGSTOP, first)
			} else {
				need.Program(t, "nft")
				hosts[0].start("nft", "table inet cut { chain in { type filter hook input priority 0; iifname eth0 "+cause+"; }; }").finish()
				resume = func() { hosts[0].start("nft", "delete table inet cut").finish() }
			}
			newcomer := hosts[1].startMember(memberSecret, join)
			time.Sleep(outage)
			resume()

			takesSteps(first, 10)
			takesSteps(second, 10)
			if changes := len(change.FindAllString(second.String(), -1)); changes != 1 {
				t.Fatalf("the members changed:\n%s", change.FindAllString(second.String(), -1))
			}
			signalAll(syscall.SIGUSR1, second)
			second.finish()
			eventually(t, func() bool { return len(appliedBy(spare))+len(appliedBy(newcomer)) > 0 }, "no one took the place: ", spare, newcomer)
			hasJoinRequests(first, 1)
			signalAll(syscall.SIGUSR1, first)
			hasMembers(2, spare, newcomer)
		})
	}
}

func TestElasticWaitsDoNotGrowWithTheSilenceLimit(t *testing.T) {
	t.Parallel()
	const limit = "TUTTI_SILENCE_LIMIT=10m"
	h := newHost(t)
	lost := h.startMember(memberSecret, limit, "TUTTI_IFACE=lo", "TUTTI_JOIN=127.0.0.1:1")

	member := startMember(t, memberSecret, limit, "-gate=5").says("at the gate", 1)
	stopped := startMember(t, memberSecret, limit, "TUTTI_JOIN="+doorOf(member))
	hasJoinRequests(member, 1)
	time.Sleep(silence / 2) // for its handshake
	signalAll(syscall.SIGSTOP, stopped)
	signalAll(syscall.SIGUSR2, member)
	takesSteps(member, 1)
	signalAll(syscall.SIGCONT, stopped)
	hasMembers(2, member, stopped)

	failsWith(lost, "no member answers")
}
