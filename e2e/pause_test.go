package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

const (
	// pause is twice the time after which a rank is suspected.
	pause = 6 * time.Second
	// repairableLimit is the default silence limit of a job that can repair itself.
	repairableLimit = 10 * time.Second
)

// waitsLong marks a test that spends its time waiting for one of the default limits.
func waitsLong(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for seconds")
	}
	t.Parallel()
}

// together runs subtests all at once, however few may run in parallel. It is for those that only wait.
func together(t *testing.T, tests map[string]func(*testing.T)) {
	done := make(chan struct{})
	for name, test := range tests {
		go func() {
			defer func() { done <- struct{}{} }()
			t.Run(name, test)
		}()
	}
	for range tests {
		<-done
	}
}

// keepWarnings has ranks put their warnings in their reports, and not print them.
func (j job) keepWarnings() job {
	j.do(order{Do: "keep warnings"})
	return j
}

func TestAPausedRankIsSuspectedAndTheJobGoesOn(t *testing.T) {
	built(t, "tutti")
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for name, l := range layouts {
		tests[name] = func(t *testing.T) {
			j := l.spawn(t).keepWarnings().init().verify()
			j.do(order{Do: "split"}) // a second communicator, which must not double the warning
			stopped := j[1].signal(syscall.SIGSTOP)
			j.tell(order{Do: "sum", Count: 100_000})
			host := "host-" + string(l[1])
			start(t, built(t, "tutti"), "status", "--watch", j[0].pid()).says("SUSPECTED: rank 1 on "+host+" has been silent for", 1).says("fails after 600 s", 1)
			time.Sleep(pause - time.Since(stopped))
			j[1].signal(syscall.SIGCONT)
			for rank, r := range j.succeed() {
				warnings := regexp.MustCompile(`a rank is suspected.* suspect=1 host=`+host).FindAllString(r.Warnings, -1)
				if rank != 1 && len(warnings) != 1 || rank == 1 && r.Warnings != "" {
					t.Errorf("rank %d logged %q", rank, r.Warnings)
				}
			}
			j.verify().do(order{Do: "close and exit"})
		}
	}
	together(t, tests)
}

// Ranks 0 and 6 of 12 are not neighbours, so rank 0 knows only by hearsay why its link is stuck.
func TestALinkWaitsForAPausedRankThatIsNoNeighbour(t *testing.T) {
	waitsLong(t)
	j := overTCP(t, 12).init()
	j[6].signal(syscall.SIGSTOP)
	j.tell(order{Do: "exchange", Count: 1})
	j[:1].stayBusy(2 * repairableLimit)
	j[6].signal(syscall.SIGCONT)
	j.succeed()
}

func TestTheDefaultLimitIsShortOnlyInAJobThatRepairsItself(t *testing.T) {
	waitsLong(t)
	agree, split := order{Do: "agree", Yes: true}, order{Do: "split"}
	tests := make(map[string]func(*testing.T))
	for name, c := range map[string]struct {
		settings [2]string
		before   []order
		fails    bool
	}{
		"a fixed job":                  {before: []order{split}},
		"after Agree":                  {before: []order{agree}, fails: true},
		"after Repair":                 {before: []order{{Do: "repair"}}, fails: true},
		"after Agree on the parent":    {before: []order{agree, split}, fails: true},
		"after a later one there":      {before: []order{split, {Do: "agree", Yes: true, OnParent: true}}, fails: true},
		"after Agree, with a limit":    {before: []order{agree}, settings: [2]string{"1m", "1m"}},
		"after Agree, with a peer's":   {before: []order{agree}, settings: [2]string{"", "1m"}},
		"a fixed job, with its peer's": {settings: [2]string{"", "10s"}, fails: true},
	} {
		tests[name] = func(t *testing.T) {
			const limit = "TUTTI_SILENCE_LIMIT="
			j := slices.Concat(layout("a").spawn(t, limit+c.settings[0]), layout("b").spawn(t, limit+c.settings[1])).keepWarnings().init()
			for _, o := range c.before {
				j.do(o)
			}
			stopped := j[1].signal(syscall.SIGSTOP)
			j.tell(order{Do: "sum", Count: 1})
			j[:1].stayBusy(repairableLimit - time.Second)
			if c.fails {
				j[:1].blame(1, "it is silent", stopped, 2*repairableLimit)
				return
			}
			j[:1].stayBusy(4 * time.Second)
			j[1].signal(syscall.SIGCONT)
			j.succeed()
		}
	}
	together(t, tests)
}

func TestAnOutageOfFourFifthsOfTheLimitDoesNoHarm(t *testing.T) {
	need.Program(t, "nft")
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for limit, outage := range map[string]time.Duration{"": 2 * pause, "10s": 8 * time.Second, "3s": 2400 * time.Millisecond} {
		for name, verdict := range verdicts {
			for _, where := range []string{"eth0", "lo"} {
				tests[fmt.Sprintf("limit %q/%s on %s", limit, name, where)] = func(t *testing.T) {
					hosts, setting := cabledHosts(t), "TUTTI_SILENCE_LIMIT="+limit
					far := hosts[1]
					if where == "lo" {
						far = hosts[0]
					}
					j := slices.Concat(hosts[0].spawn(1, setting), far.spawn(1, setting, "TUTTI_HOST_ID=far")).keepWarnings().init().verify()
					began := time.Now()
					heal := hosts[0].firewall(where, verdict)
					j.tell(order{Do: "sum", Count: 100_000})
					time.Sleep(outage - time.Since(began))
					heal()
					j.succeed()
					j.verify()
				}
			}
		}
	}
	together(t, tests)
}

// A firewall tells its own host's kernel of a packet that it drops on the way out. One that is lost on the way is only sent
// again later and later, and a cable that was out also needs a new link address. The harm depends on where between two heartbeats the outage begins.
func TestPacketsLostOnTheWayForFourFifthsOfTheLimitDoNoHarm(t *testing.T) {
	waitsLong(t)
	const setting, outage = "TUTTI_SILENCE_LIMIT=3s", 2400 * time.Millisecond
	tests := make(map[string]func(*testing.T))
	for i := range 12 {
		phase, cable := time.Duration(i/2)*40*time.Millisecond, [][2]string{{"nomaster", "master switch"}, {"down", "up"}}[i%2]
		tests[fmt.Sprint(cable[0], " after ", phase)] = func(t *testing.T) {
			hub, hosts := switchedHosts(t, 2)
			j := slices.Concat(hosts[0].spawn(1, setting), hosts[1].spawn(1, setting)).init().verify()
			time.Sleep(phase)
			began := time.Now()
			hub.ip("link set eth0 " + cable[0])
			j.tell(order{Do: "sum", Count: 100_000})
			time.Sleep(outage - time.Since(began))
			hub.ip("link set eth0 " + cable[1])
			j.succeed()
			j.verify()
		}
	}
	together(t, tests)
}

func TestRanksMeetThroughAPauseOrAnOutage(t *testing.T) {
	need.Program(t, "nft")
	waitsLong(t)
	// Rank 1 waits at the rendezvous, which rank 0 serves, and rank 0 comes only after the trouble.
	meet := func(t *testing.T, setting string, trouble func(hosts [2]host, maker *process)) {
		hosts := cabledHosts(t)
		j := slices.Concat(hosts[0].spawn(1, setting), hosts[1].spawn(1, setting)).keepWarnings()
		id := j[:1].do(order{Do: "make an ID"})[0].ID
		j[1].tell(order{Do: "init", ID: id, Size: 2, Rank: 1})
		j[1:].stayBusy(time.Second)
		trouble(hosts, j[0])
		j[0].tell(order{Do: "init", ID: id, Size: 2, Rank: 0})
		j.succeed()
		j.verify()
	}
	together(t, map[string]func(*testing.T){
		"a pause": func(t *testing.T) {
			meet(t, "TUTTI_SILENCE_LIMIT=", func(_ [2]host, maker *process) {
				maker.signal(syscall.SIGSTOP)
				time.Sleep(pause)
				maker.signal(syscall.SIGCONT)
			})
		},
		"an outage": func(t *testing.T) {
			meet(t, "TUTTI_SILENCE_LIMIT=10s", func(hosts [2]host, _ *process) {
				heal := hosts[1].firewall("eth0", verdicts["drop"])
				time.Sleep(7500 * time.Millisecond)
				heal()
				time.Sleep(3 * time.Second) // past the limit, and before the kernel sends again
			})
		},
		"an outage just before the last rank": func(t *testing.T) {
			meet(t, "TUTTI_SILENCE_LIMIT=10s", func(hosts [2]host, _ *process) {
				heal := hosts[1].firewall("eth0", verdicts["drop"])
				time.Sleep(7500 * time.Millisecond)
				heal() // The rendezvous then ends within the limit, and its answer comes after it.
			})
		},
	})
}

func TestCloseDoesNotWaitForAPausedRankOrFailIt(t *testing.T) {
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for name, l := range layouts {
		tests[name] = func(t *testing.T) {
			j := l.spawn(t).keepWarnings().init().verify()
			stopped := j[1].signal(syscall.SIGSTOP)
			j.tell(order{Do: "broadcast", Count: 1000})
			j.without(1).succeed()
			j.without(1).do(order{Do: "close and exit"})
			if took := time.Since(stopped); took > repairableLimit {
				t.Errorf("Close took %v", took)
			}
			j[1].signal(syscall.SIGCONT)
			j[1:2].succeed()
			j[1:2].do(order{Do: "close and exit"})
		}
	}
	together(t, tests)
}

func TestADeathIsKnownAtOnceAfterALongPause(t *testing.T) {
	waitsLong(t)
	tests := make(map[string]func(*testing.T))
	for name, paused := range map[string]int{"of the dead": 0, "of the survivor": 1} {
		tests[name] = func(t *testing.T) {
			j := layout("ab").spawn(t).keepWarnings().init()
			j[paused].signal(syscall.SIGSTOP)
			time.Sleep(pause)
			killed := j[0].signal(syscall.SIGKILL)
			j[1].signal(syscall.SIGCONT)
			j[1].tell(order{Do: "sum", Count: 1})
			j[1:].blame(0, "it died", killed, 2*time.Second)
			j.repair(0)
		}
	}
	together(t, tests)
}

func TestAGrowThatGivesUpOnAPausedNewcomerLeavesTheGroupWhole(t *testing.T) {
	waitsLong(t)
	p := layout("aab").spawn(t).keepWarnings()
	j := p[:2].init()
	id := j.growID(0)
	p[2].tell(order{Do: "join", ID: id, Size: 3, Rank: 2})
	p[2:].stayBusy(time.Second) // by when it has registered
	p[2].signal(syscall.SIGSTOP)
	for _, r := range j.refuse(order{Do: "grow", ID: id, Size: 3, Time: time.Second}) {
		if !strings.Contains(r.Err, "deadline") {
			t.Errorf("got %q", r.Err)
		}
	}
	j.verify().agree(true, true)
}
