package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	silence        = time.Second
	silenceSetting = "TUTTI_SILENCE_LIMIT=1s"
)

func withEachVictim(t *testing.T, test func(j job, victim int)) {
	for name, l := range layouts {
		for victim := range len(l) {
			t.Run(fmt.Sprint(name, "/rank ", victim), func(t *testing.T) {
				t.Parallel()
				test(l.spawn(t, silenceSetting).init(), victim)
			})
		}
	}
}

func TestAKilledRankIsNamedWithinASecond(t *testing.T) {
	for _, count := range []int{1, 300_000} {
		withEachVictim(t, func(j job, victim int) {
			j.do(order{Do: "sum until it fails", Count: count})
			j.without(victim).blame(victim, "it died", j[victim].signal(syscall.SIGKILL), time.Second)
		})
	}
}

func TestARankKilledBeforeAnyLinkIsUpIsNamed(t *testing.T) {
	withEachVictim(t, func(j job, victim int) {
		killed := j[victim].signal(syscall.SIGKILL)
		j.without(victim).tell(order{Do: "sum", Count: 1})
		j.without(victim).blame(victim, "it died", killed, time.Second)
	})
}

func TestAStoppedRankIsNamedAfterTheSilenceLimit(t *testing.T) {
	withEachVictim(t, func(j job, victim int) {
		j.do(order{Do: "sum until it fails", Count: 100_000})
		j.without(victim).blame(victim, "it is silent", j[victim].signal(syscall.SIGSTOP), silence+time.Second)

		// When it wakes it learns of the failure, and blames no one else for its own pause.
		j[victim:victim+1].blame(victim, "it is silent", j[victim].signal(syscall.SIGCONT), patience)
	})
}

func TestARankThatComputesIsNotSuspected(t *testing.T) {
	for _, procs := range []string{"", "1"} {
		withComputing := func(l layout) func(*testing.T) {
			return func(t *testing.T) {
				t.Parallel()
				j := l.spawn(t, silenceSetting, "GOMAXPROCS="+procs).init()
				for computing := range j {
					j[computing].tell(order{Do: "compute", Time: 3 * silence})
					j.tell(order{Do: "sum", Count: 100_000})
					j[computing].hear()
					j.succeed()
				}
			}
		}
		t.Run("shm/GOMAXPROCS="+procs, withComputing("aaa"))
		t.Run("tcp/GOMAXPROCS="+procs, withComputing("abc"))
	}
}

func TestAJobThatIsPausedAsAWholeCarriesOn(t *testing.T) {
	t.Parallel()
	j := layouts["mixed"].spawn(t, silenceSetting).init()
	for _, p := range j {
		p.signal(syscall.SIGSTOP)
	}
	time.Sleep(2 * silence)
	for _, p := range j {
		p.signal(syscall.SIGCONT)
	}
	j.do(order{Do: "compute", Time: silence / 2})
	j.do(order{Do: "sum", Count: 1})
}

func TestARankMayExitStraightAfterItsLastOperation(t *testing.T) {
	withEachVictim(t, func(j job, first int) {
		broadcast := order{Do: "broadcast", Count: 4000, Rank: first}
		j[first].tell(broadcast)
		j[first].tell(order{Do: "close and exit"})
		j[first : first+1].succeed()
		j[first : first+1].succeed()
		<-j[first].reports // closed by the exit
		rest := j.without(first)
		rest.do(broadcast)
		rest.tell(order{Do: "sum", Count: 1})
		rest.blame(first, "closed", time.Now(), patience)
	})
}

func TestTheMakerOfAnIDNeedNotBeARankOrStay(t *testing.T) {
	t.Parallel()
	maker, j := layout("a").spawn(t), layouts["mixed"].spawn(t)
	id := maker.do(order{Do: "make an ID"})[0].ID
	for rank, p := range j {
		p.tell(order{Do: "init", ID: id, Size: len(j), Rank: rank})
	}
	j.succeed()
	maker[0].signal(syscall.SIGKILL)
	j.do(order{Do: "exercise", Count: 1000})
}

func TestInitWithARankMissingListsItAtTheDeadline(t *testing.T) {
	const deadline = time.Second
	for name, l := range layouts {
		for missing := range len(l) {
			t.Run(fmt.Sprint(name, "/rank ", missing), func(t *testing.T) {
				t.Parallel()
				j := l.spawn(t)
				id := j.do(order{Do: "make an ID"})[missing].ID
				began := time.Now()
				for rank, p := range j {
					if rank != missing {
						p.tell(order{Do: "init", ID: id, Size: len(j), Rank: rank, Time: deadline})
					}
				}
				for _, p := range j.without(missing) {
					r := p.hear()
					if took := r.At.Sub(began); !slices.Equal(r.Absent, []int{missing}) || took < deadline || took > deadline+5*time.Second {
						t.Errorf("after %v: %q", took, r.Err)
					}
				}
			})
		}
	}
}

func TestInitNamesADuplicateRankAndADifferingSize(t *testing.T) {
	for words, second := range map[string]order{"duplicate rank 1": {Size: 3, Rank: 1}, "gave size 4": {Size: 4, Rank: 2}} {
		j := layout("ab").spawn(t)
		id := j.do(order{Do: "make an ID"})[0].ID
		j[0].tell(order{Do: "init", ID: id, Size: 3, Rank: 1})
		j[1].tell(order{Do: "init", ID: id, Size: second.Size, Rank: second.Rank})
		for _, p := range j {
			if r := p.hear(); !r.Mismatch || !strings.Contains(r.Err, words) || !strings.Contains(r.Err, "host-b") {
				t.Errorf("got %q, want %q", r.Err, words)
			}
		}
	}
}

func TestAMismatchIsFoundWithinTwoSeconds(t *testing.T) {
	for name, l := range layouts {
		j := l.spawn(t).init()
		began := time.Now()
		for rank, p := range j {
			p.tell(order{Do: "broadcast", Count: 1, Rank: (rank + 1) % len(j)}) // all wait, and none sends
		}
		for _, p := range j {
			if r := p.hear(); !r.Mismatch || r.At.Sub(began) > 2*time.Second {
				t.Errorf("%s: after %v: %q", name, r.At.Sub(began), r.Err)
			}
		}
	}
}
