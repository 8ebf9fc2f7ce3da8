package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func TestChainsOfChanges(t *testing.T) {
	for name, chain := range map[string]func(p job){
		"grow three times": func(p job) { p[:2].init().grow(p[2]).grow(p[3]).grow(p[4]) },
		"grow by four":     func(p job) { p[:2].init().grow(p[2:6]...) },
		"from one to many": func(p job) { p[:1].init().grow(p[1:6]...) },
		"one to nine and back": func(p job) {
			j := p[:1].init()
			for _, newcomer := range p[1:] {
				j = j.grow(newcomer)
			}
			for len(j) > 1 {
				j = j.shrink(len(j) * 7 / 3 % len(j))
			}
		},
		"grow, shrink, grow": func(p job) { p[:2].init().grow(p[2:4]...).shrink(0).grow(p[4]) },
		// The rank that joins still holds the communicator that it was shrunk away from.
		"shrink, then grow by the same process": func(p job) { p[:4].init().shrink(1).grow(p[1]) },
		"abort both, and start afresh": func(p job) {
			p[:2].init().grow(p[2]).do(order{Do: "abort"})
			p[:2].do(order{Do: "abort", OnParent: true})
			p[1:3].init().grow(p[0])
		},
	} {
		for _, l := range []layout{"aaaaaaaaa", "abcdefghi", "abacbcaad"} {
			t.Run(fmt.Sprint(name, "/", l), func(t *testing.T) {
				t.Parallel()
				if name != "one to nine and back" {
					l = l[:6]
				}
				chain(l.spawn(t))
			})
		}
	}
}

func TestAnyMemberMakesTheIDAndAnyGivesIt(t *testing.T) {
	t.Parallel()
	p := layout("abababa").spawn(t)
	j, nonces := p[:3].init(), make(map[[8]byte]bool)
	for i, given := range []func(int) bool{even, func(int) bool { return true }, func(int) bool { return false }, func(rank int) bool { return rank == 1 }} {
		maker := i % 2 * (len(j) - 1) // the first or the last
		var id tutti.ID
		for _, maker := range []int{1, maker, maker} { // only the last is used
			id = j.growID(maker)
			nonces[[8]byte(id[:])] = true
		}
		j = j.startGrowing(id, p[len(j):][:1], given)
		for _, r := range j.succeed() {
			if want := append([]int{0, 1, 2, 3, 4, 5}[:len(j)-1], -1); !slices.Equal(r.Previous, want) {
				t.Errorf("the previous ranks are %v, want %v", r.Previous, want)
			}
		}
		j.verify()[len(j)-1:].refuse(order{Do: "join", ID: id, Size: len(j), Rank: len(j) - 1}, "has been used")
	}
	if len(nonces) != 12 {
		t.Errorf("12 IDs have %d different nonces", len(nonces))
	}
}

func TestTheParentStaysUsableAndClosesInAnyOrder(t *testing.T) {
	for _, parentFirst := range []bool{false, true} {
		p := layout("aabb").spawn(t)
		members := p[:3].init()
		members.grow(p[3])
		members.do(order{Do: "exercise", Count: 10, OnParent: true})
		if parentFirst {
			members.do(order{Do: "close", OnParent: true})
			p.verify()
		} else {
			p.do(order{Do: "close"})
			members.do(order{Do: "exercise", Count: 10, OnParent: true})
		}
	}
}

func TestBadGrowsAreRefusedLocallyAndAValidOneFollows(t *testing.T) {
	t.Parallel()
	p := layout("aab").spawn(t)
	j, newcomer := p[:2].init(), p[2:]
	id, plain := j.growID(0), j.do(order{Do: "make an ID"})[0].ID
	for words, o := range map[string]order{
		"size 2 is not above":   {Do: "grow", ID: id, Size: 2},
		"size -1 is not above":  {Do: "grow", Size: -1},
		"this communicator's":   {Do: "grow", ID: plain, Size: 3},
		"only for Shrink":       {Do: "grow", Size: 3, Settings: []string{"abort"}},
		"rank 0 is excluded":    {Do: "shrink", Exclude: []int{0}},
		"rank 2 is not in this": {Do: "shrink", Exclude: []int{2}},
		"color -2":              {Do: "split", Color: -2},
	} {
		j[:1].refuse(o, "invalid argument", words)
	}
	for words, o := range map[string]order{
		"not 1":               {Do: "join", ID: id, Size: 3, Rank: 1},
		"not 3":               {Do: "join", ID: id, Size: 3, Rank: 3},
		"size 2 is not above": {Do: "join", ID: id, Size: 2, Rank: 1},
		"not one that":        {Do: "join", Size: 3, Rank: 2},
		"is for Init":         {Do: "join", ID: plain, Size: 3, Rank: 2},
		"is for Join":         {Do: "init", ID: id, Size: 3, Rank: 2},
	} {
		newcomer.refuse(o, "invalid argument", words)
	}
	j[0].tell(order{Do: "grow", Size: 3})
	j[1].tell(order{Do: "grow", Size: 4})
	j.fail("mismatched", "size 3", "size 4")
	j.startGrowing(id, newcomer, even).succeed()
	p.verify().refuse(order{Do: "grow", Size: 4}, "no member gave an ID")
}

func TestOptionsAreInheritedAndOnlySomeDifferencesFail(t *testing.T) {
	t.Parallel()
	p := layout("aaaab").spawn(t)
	j := p[:2]
	id := j.do(order{Do: "make an ID"})[0].ID
	for rank, member := range j {
		member.tell(order{Do: "init", ID: id, Size: 2, Rank: rank, Settings: []string{"reproducible"}})
	}
	j.succeed()
	growBy := func(newcomer *process, members []string, own ...string) job {
		id := j.growID(0)
		j.tell(order{Do: "grow", Size: len(j) + 1, Settings: members})
		newcomer.tell(order{Do: "join", ID: id, Size: len(j) + 1, Rank: len(j), Settings: own})
		return append(slices.Clip(j), newcomer)
	}
	growBy(p[2], nil).fail("invalid usage", "TUTTI_REPRODUCIBLE is true on rank 0", "false on rank 2")
	growBy(p[4], nil, "reproducible", "shm").fail("invalid usage", "no transport in common")
	j = growBy(p[2], nil, "reproducible", "tcp", "tiny chunks")
	j.succeed()
	j = growBy(p[3], []string{"not reproducible"}, "grid")
	j.succeed()
	j.verify().grow(p[4])
}

func TestAGrowWhoseNewcomerNeverComesLeavesTheParentUsable(t *testing.T) {
	t.Parallel()
	p := layout("abab").spawn(t)
	j := p[:2].init()
	id := j.growID(1)
	p[2].tell(order{Do: "join", ID: id, Size: 4, Rank: 2})
	j.tell(order{Do: "grow", Size: 4, Time: time.Second})
	for _, r := range p[:3].fail("deadline") {
		if !slices.Equal(r.Absent, []int{3}) {
			t.Errorf("got %q, want rank 3 absent", r.Err)
		}
	}
	j.verify().grow(p[2:]...)
}

func TestGrowIDOutlastsAPeersCloseAndItsNewcomersDoNotWaitForever(t *testing.T) {
	t.Parallel()
	p := layout("aab").spawn(t)
	j := p[:2].init()
	j[1:].do(order{Do: "close and exit"})
	p[2].tell(order{Do: "join", ID: j.growID(0), Size: 3, Rank: 2})
	j[:1].refuse(order{Do: "grow", Size: 3}, "Grow", "rank 1", "closed")
	p[2:].fail()
}

func TestShrinkNeedsNothingFromTheExcluded(t *testing.T) {
	for fate, befall := range map[string]func(job){
		"alive":   func(job) {},
		"closed":  func(j job) { j.do(order{Do: "close"}) },
		"aborted": func(j job) { j.do(order{Do: "abort"}) },
		"stopped": func(j job) { j.signal(syscall.SIGSTOP) },
		"dead":    func(j job) { j.signal(syscall.SIGKILL) },
	} {
		for _, l := range []layout{"aaaaa", "abcab"} {
			t.Run(fmt.Sprint(fate, "/", l), func(t *testing.T) {
				t.Parallel()
				// With so long a limit, waiting for a stopped rank would be a hang.
				j := l.spawn(t, "TUTTI_SILENCE_LIMIT=1h").init().verify()
				befall(job{j[0], j[2], j[3]}) // a majority, and the first
				j.shrink(3, 0, 2)
			})
		}
	}
}

func (j job) signal(s syscall.Signal) {
	for _, p := range j {
		p.signal(s)
	}
}

func TestShrinkLetsPendingOperationsFinishUnlessToldToAbort(t *testing.T) {
	t.Parallel()
	j := layout("aab").spawn(t).init()
	j[:2].do(order{Do: "start a barrier"})
	j[:2].tell(order{Do: "shrink", Exclude: []int{2}})
	j[:2].stayBusy(300 * time.Millisecond)
	j[2:].do(order{Do: "start a barrier"})
	j[:2].succeed()
	j.do(order{Do: "wait"})

	j = j.init()
	j[:2].do(order{Do: "start a barrier"})
	j.leaveOut(order{Do: "shrink", Exclude: []int{2}, Settings: []string{"abort"}}, 2).refuse(order{Do: "wait"}, "aborted")
}

func TestAShrinkThatKeepsADeadRankNamesIt(t *testing.T) {
	for _, dead := range []int{1, 3} { // the first of those kept, where they meet, and another
		j := layout("abab").spawn(t).init()
		killed := j[dead].signal(syscall.SIGKILL)
		rest := j.without(dead)[1:]
		rest.tell(order{Do: "shrink", Exclude: []int{0}})
		rest.blame(dead, "it died", killed, patience)
		j.shrink(0, dead)
	}
}

func TestSplitOrdersByKeyThenRank(t *testing.T) {
	t.Parallel()
	j := layout("aabbab").spawn(t).init()
	for rank, place := range [][2]int{{7, 5}, {0, 0}, {7, -1}, {tutti.NoColor, 0}, {7, 5}, {0, 0}} {
		j[rank].tell(order{Do: "split", Color: place[0], Key: place[1]})
	}
	if r := j.succeed(); r[3].Yes || !slices.Equal(r[0].Previous, []int{2, 0, 4}) || !slices.Equal(r[5].Previous, []int{1, 5}) {
		t.Fatalf("got %+v", r)
	}
	job{j[2], j[0], j[4]}.verify()
	job{j[1], j[5]}.verify()
}

func TestRanksMeetInAShrinkHoweverOftenOneHasFailedAlone(t *testing.T) {
	t.Parallel()
	j := layout("aab").spawn(t).init()
	for range 2 {
		j[1:2].refuse(order{Do: "shrink", Exclude: []int{2}, Time: 1}, "deadline")
	}
	j.shrink(2)
}

func TestAShrinkDoesNotWaitForARankThatRepairs(t *testing.T) {
	t.Parallel()
	j := layout("aab").spawn(t).init()
	j[1].tell(order{Do: "repair"})
	j[0].tell(order{Do: "shrink", Exclude: []int{2}})
	j[:1].blame(1, "called Repair", time.Now(), patience)
}

func TestAShrinkBlamesAStoppedTreeNodeAndSucceedsOnceItIsBack(t *testing.T) {
	const treeNode = 16
	j := layout(strings.Repeat("ab", 10)).spawn(t, "TUTTI_SILENCE_LIMIT=30s").init()
	j[treeNode].signal(syscall.SIGSTOP)
	brief := order{Do: "shrink", Time: time.Second}
	j.without(treeNode).tell(brief)
	for _, p := range j.without(treeNode) {
		if r := p.hear(); r.Err == "" || r.Absent != nil && !slices.Equal(r.Absent, []int{treeNode}) {
			t.Errorf("got %q", r.Err)
		}
	}
	j[treeNode].signal(syscall.SIGCONT)
	j[treeNode : treeNode+1].refuse(order{Do: "shrink"})
	j.shrink()
}
