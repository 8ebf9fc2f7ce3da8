package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func (j job) agree(want bool, votes ...bool) {
	j[0].t.Helper()
	for rank, p := range j {
		p.tell(order{Do: "agree", Yes: votes[rank%len(votes)]})
	}
	for rank, r := range j.succeed() {
		if r.Yes != want {
			j[0].t.Fatalf("rank %d got %v from the votes %v", rank, r.Yes, votes)
		}
	}
}

func TestAgreeIsTrueOnlyIfEveryMemberPassedTrue(t *testing.T) {
	withEachVictim(t, func(j job, victim int) {
		j.agree(true, true)
		j.agree(false, true, true, false)
		j.verify().agree(true, true)
		j.tell(order{Do: "broadcast", Rank: victim, Time: 1}) // which fails it
		j.fail()
		j.agree(true, true)
		j[victim].signal(syscall.SIGKILL)
		j.without(victim).agree(false, true)
		j.repair(victim).agree(true, true)
	})
}

func TestSurvivorsGetTheSameAnswersWhoeverDiesDuringAgree(t *testing.T) {
	t.Parallel()
	for round := range 12 {
		j := layout("aabb").spawn(t).init()
		j.tell(order{Do: "agree until no"})
		time.Sleep(time.Duration(10+round) * time.Millisecond)
		for range 1 + round%2 {
			j[round%len(j)].signal(syscall.SIGKILL)
			j = j.without(round % len(j))
		}
		reports := j.succeed()
		if slices.ContainsFunc(reports, func(r report) bool { return r.Bytes != reports[0].Bytes }) {
			t.Fatalf("the survivors got different numbers of yeses: %+v", reports)
		}
	}
}

func TestRepairLeavesOutExactlyThoseWhoAreGone(t *testing.T) {
	for fate, befall := range map[string]func(job){
		"dead":    func(j job) { j.signal(syscall.SIGKILL) },
		"stopped": func(j job) { j.signal(syscall.SIGSTOP) },
		"closed":  func(j job) { j.do(order{Do: "close and exit"}) },
	} {
		t.Run(fate, func(t *testing.T) {
			withEachVictim(t, func(j job, victim int) {
				befall(j[victim : victim+1])
				j.repair(victim)
			})
		})
	}
}

// One rank waits at a time. Two in different calls would be a mismatch, which may be found before the Repair is.
func TestRepairFetchesRanksOutOfOperationsAndWaitsForThoseThatCompute(t *testing.T) {
	t.Parallel()
	for _, waiting := range []order{{Do: "sum", Count: 1}, {Do: "agree", Yes: true}} {
		j := layout("aab").spawn(t, silenceSetting).init()
		j[1].tell(waiting)
		j[2].tell(order{Do: "compute", Time: 2 * silence})
		j[0].tell(order{Do: "repair"})
		j[2].tell(order{Do: "repair"})
		if waiting.Do == "sum" {
			j[1:2].blame(0, "called Repair", time.Now(), patience)
		} else if j[1].hear().Yes {
			t.Error("Agree is true though others called Repair")
		}
		j[1].tell(order{Do: "repair"})
		j[2].hear()
		j.succeed()
		j.verify()
	}
}

func TestTheOneSurvivorOfManyKilledGoesOn(t *testing.T) {
	for _, l := range []layout{"abab", "aabbccdde"} {
		for _, survivor := range []int{0, len(l) - 1} {
			j := l.spawn(t).init()
			j.without(survivor).signal(syscall.SIGKILL)
			j[survivor:survivor+1].agree(false, true)
			_, gone := j.only(func(rank int) bool { return rank != survivor })
			j.repair(gone...)
		}
	}
}

func TestALargeGroupRepairsAfterLosingAThird(t *testing.T) {
	j := layout(strings.Repeat("abc", 8)).spawn(t, "TUTTI_SILENCE_LIMIT=20s").init()
	j[:8].signal(syscall.SIGKILL)
	j.repair(0, 1, 2, 3, 4, 5, 6, 7)
}

func TestAStrictMajorityCountsTheDead(t *testing.T) {
	t.Parallel()
	j := slices.Concat(layout("aab").spawn(t), layout("bb").spawn(t, "TUTTI_STRICT_MAJORITY=yes")).init()
	j[4].signal(syscall.SIGKILL)
	j = j.repair(4)
	j[1:3].signal(syscall.SIGKILL)
	job{j[0], j[3]}.refuse(order{Do: "repair", Time: time.Second}, "deadline")
}

// Whatever call a death interrupts, the survivors must end up holding the same communicator.
func TestDeathsDuringAChangeNeitherHangNorSplitTheGroup(t *testing.T) {
	for _, call := range []string{"repair", "grow", "shrink", "split"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			random, interrupted := rand.New(rand.NewPCG(uint64(len(call)), 0)), 0
			span := 8 * time.Millisecond // follows how long the call takes on this machine
			for round := range 25 {
				t.Run(fmt.Sprint(round), func(t *testing.T) {
					p := layout("ababa").spawn(t)
					j := p[:4].init()
					switch call {
					case "grow":
						j = j.startGrowing(j.growID(round%4), p[4:], even)
					case "repair":
						j[3].signal(syscall.SIGKILL)
						fallthrough
					case "shrink":
						j = j[:3]
						fallthrough
					default:
						j.tell(order{Do: call, Exclude: []int{3}})
					}
					victim := random.IntN(min(len(j), 4))
					time.Sleep(time.Duration(random.Int64N(int64(span))))
					j[victim].signal(syscall.SIGKILL)

					j = j.without(victim)
					first := j[0].hear()
					for _, other := range j[1:] {
						if r := other.hear(); (r.Err == "") != (first.Err == "") || r.Err == "" && r.Size != first.Size || call == "repair" && r.Err != "" {
							t.Fatalf("one rank got %+v, and another %+v", first, r)
						}
					}
					span = span * 3 / 4
					if first.Err != "" || first.Size == len(j) {
						span, interrupted = 2*span, interrupted+1
					}
					switch {
					case first.Err != "" && call == "grow":
						j = j[:3]
					case first.Err != "" && call == "shrink":
						j = append(j, p[3])
					}
					j.do(order{Do: "repair"})
					j.verify()
				})
			}
			t.Logf("%d of 25 deaths came in time to change the outcome", interrupted)
		})
	}
}

func TestARankThatWasVotedOutNeverGoesOnAlone(t *testing.T) {
	for name, after := range map[string]func(job){
		"the others run":        func(job) {},
		"they close the parent": func(j job) { j.do(order{Do: "close", OnParent: true}) },
		"they finish":           func(j job) { j.do(order{Do: "close and exit"}) },
		"they are killed":       func(j job) { j.signal(syscall.SIGKILL) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := layout("aab").spawn(t, silenceSetting).init()
			j[0].signal(syscall.SIGSTOP)
			after(j.repair(0))
			j[0].signal(syscall.SIGCONT)
			j[:1].refuse(order{Do: "repair"}, "evicted")
			j[:1].refuse(order{Do: "agree", Yes: true}, "evicted")
		})
	}
}

func TestAWholeJobThatIsSuspendedLosesNobody(t *testing.T) {
	t.Parallel()
	j := layout("aabb").spawn(t, silenceSetting).init()
	j[:3].tell(order{Do: "repair"})
	j.signal(syscall.SIGSTOP)
	time.Sleep(3 * silence)
	for _, p := range j {
		p.signal(syscall.SIGCONT)
		time.Sleep(silence / 20)
	}
	j[3].tell(order{Do: "repair"})
	j.succeed()
	j.verify()
}

func TestAgreeFetchesARankOutOfAnotherCollective(t *testing.T) {
	t.Parallel()
	j := layout("ab").spawn(t).init()
	j[0].tell(order{Do: "agree"})
	j[1:].refuse(order{Do: "sum", Count: 1}, "mismatched", "Agree() #1", "AllReduce")
	j[1:].agree(false, true)
	j[:1].succeed()
}

func TestRanksThatExitStraightAfterAgreeLeaveNoOneWaiting(t *testing.T) {
	t.Parallel()
	for range 20 {
		j := layout("aab").spawn(t, "TUTTI_STRICT_MAJORITY=1").init()
		j.do(order{Do: "agree and exit", Time: 10 * time.Second})
	}
}

func TestARankThatShrinkExcludedNeverGoesOnAlone(t *testing.T) {
	for name, after := range map[string]func(job){
		"the others run":        func(job) {},
		"they close the parent": func(j job) { j.do(order{Do: "close", OnParent: true}) },
		"they finish":           func(j job) { j.do(order{Do: "close and exit"}) },
	} {
		for _, settings := range [][]string{nil, {"abort"}} {
			t.Run(fmt.Sprint(name, settings), func(t *testing.T) {
				t.Parallel()
				j := layout("aab").spawn(t).init()
				after(j.leaveOut(order{Do: "shrink", Exclude: []int{0}, Settings: settings}, 0))
				j[:1].refuse(order{Do: "repair", Time: 10 * time.Second}, "evicted")
			})
		}
	}
}

func TestAnExcludedRankStaysAMemberOfAParentThatIsStillInUse(t *testing.T) {
	t.Parallel()
	j := layout("aab").spawn(t).init()
	j.shrink(0)
	for _, o := range []order{{Do: "sum", Count: 1}, {Do: "repair"}} {
		j[0].tell(o)
		o.OnParent = true
		j[1:].tell(o)
		j.succeed()
	}
}

func TestSplitWorksAfterItWasMismatchedWithGrow(t *testing.T) {
	t.Parallel()
	j := layout("ab").spawn(t).init()
	j[0].tell(order{Do: "split"})
	j[1].tell(order{Do: "grow", Size: 3})
	j.fail("mismatched")
	j.do(order{Do: "split", Time: 10 * time.Second})
	j.verify()
}

func TestExcludedRanksAreMembersAgainAsSoonAsTheOtherHasAgreedWithThem(t *testing.T) {
	t.Parallel()
	j := layout("aab").spawn(t, "TUTTI_SILENCE_LIMIT=2s").keepWarnings().init()
	j[:1].do(order{Do: "shrink", Exclude: []int{1, 2}})
	j[0].tell(order{Do: "agree", Yes: true, OnParent: true})
	j[1:].do(order{Do: "agree", Yes: true})
	j[0].signal(syscall.SIGKILL)
	j[1:].do(order{Do: "repair"})
	j[1:].verify()
}
