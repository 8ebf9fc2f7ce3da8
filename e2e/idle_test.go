package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// These tests are of communicators that share their processes' heartbeats and lifelines.

func (p *process) sockets() (count int) {
	descriptors, _ := filepath.Glob("/proc/" + p.pid() + "/fd/*")
	for _, path := range descriptors {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "socket:") {
			count++
		}
	}
	return count
}

func TestIdleCommunicatorsUseUnderOnePercentOfACore(t *testing.T) {
	const communicators, wait = 200, 3 * time.Second
	for _, l := range []layout{"aaaa", "abab"} {
		j := l.spawn(t).init()
		for range communicators {
			j.do(order{Do: "split"})
			j.do(order{Do: "sum", Count: 1})
		}
		j.do(order{Do: "sleep", Time: time.Second}) // in which the last calls are acknowledged and compared
		for rank, r := range j.do(order{Do: "sleep", Time: wait}) {
			t.Logf("%s, rank %d: %v, with %d sockets", l, rank, r.CPU, j[rank].sockets())
			if r.CPU > wait/100 && !need.Race {
				t.Errorf("%s, rank %d: %v of processor time in %v", l, rank, r.CPU, wait)
			}
			if sockets := j[rank].sockets(); l == "aaaa" && sockets > 20 {
				t.Errorf("rank %d has %d sockets for %d communicators in shared memory", rank, sockets, communicators)
			}
		}
	}
}

func TestADeathIsKnownAtOnceThoughAnotherCommunicatorRevokedItsLifeline(t *testing.T) {
	t.Parallel()
	j := layout("ab").spawn(t).keepWarnings().init()
	j.do(order{Do: "split"})
	j[1].signal(syscall.SIGSTOP)
	j[:1].do(order{Do: "close"}) // the child, whose goodbye gets no answer
	j[0].signal(syscall.SIGKILL)
	resumed := j[1].signal(syscall.SIGCONT)
	j[1].tell(order{Do: "sum", Count: 1, OnParent: true})
	j[1:].blame(0, "it died", resumed, 2*time.Second)
	j[1].tell(order{Do: "sum", Count: 1})
	j[1:].fail("closed")
}

func TestRanksThatWaitForEachOtherAfterAnIdleTimeAreMismatched(t *testing.T) {
	t.Parallel()
	j := layout("ab").spawn(t).init()
	j.do(order{Do: "sleep", Time: time.Second}) // after which the communicator has no timer
	for rank, p := range j {
		p.tell(order{Do: "broadcast", Count: 1, Rank: 1 - rank})
	}
	for _, r := range j.fail() {
		if !r.Mismatch {
			t.Errorf("got %q", r.Err)
		}
	}
}

// In a communicator of ten, rank 5 is no neighbour of rank 0, and so sees nothing happen while it waits.
func TestAShrinkThatListsASilentRankFailsOnEveryRank(t *testing.T) {
	t.Parallel()
	j := layout("aaaaaaaaaa").spawn(t, "TUTTI_SILENCE_LIMIT=3s").keepWarnings().init()
	j[0].signal(syscall.SIGSTOP)
	j[1:].refuse(order{Do: "sum", Count: 1}, "rank 0", "silent")
	j[1:].do(order{Do: "sleep", Time: time.Second}) // in which the gossip about that dies down
	j[5:6].refuse(order{Do: "shrink", Exclude: []int{9}, Time: 20 * time.Second}, "rank 0", "silent")
}
