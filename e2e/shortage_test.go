package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

// limitDescriptors is the rank's side of an order. It sets a limit, or leaves that many beyond those in use.
func limitDescriptors(limit int, beyondUse bool) error {
	if beyondUse {
		// The limit is on a descriptor's number, and there may be gaps among those in use.
		for number := 0; number < limit || isOpen(number); number++ {
			if isOpen(number) {
				limit++
			}
		}
	}
	var now syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &now); err != nil {
		return err
	}
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: uint64(limit), Max: now.Max})
}

func isOpen(descriptor int) bool {
	var stat syscall.Stat_t
	return syscall.Fstat(descriptor, &stat) == nil
}

func overTCP(t *testing.T, size int) job {
	return layout(strings.Repeat("a", size)).spawn(t, "TUTTI_TRANSPORT=tcp").keepWarnings()
}

// failSoon checks that every rank's call fails long before its deadline, with an error that names the limit.
func (j job) failSoon() {
	j[0].t.Helper()
	for _, r := range j.fail() {
		if strings.Contains(r.Err, "deadline") || !strings.Contains(r.Err, "ulimit -n") {
			j[0].t.Errorf("got %q", r.Err)
		}
	}
}

func TestInitFailsSoonWhenRanksAreShortOfDescriptors(t *testing.T) {
	for _, c := range []struct{ size, short, limit int }{{32, 32, 28}, {32, 32, 40}, {16, 1, 20}} {
		t.Run(fmt.Sprintf("%d of %d have %d", c.short, c.size, c.limit), func(t *testing.T) {
			j := overTCP(t, c.size)
			j[:c.short].do(order{Do: "limit descriptors", Count: c.limit})
			id := j[:1].do(order{Do: "make an ID"})[0].ID
			for rank, p := range j {
				p.tell(order{Do: "init", ID: id, Size: len(j), Rank: rank, Time: 30 * time.Second})
			}
			j.failSoon()
		})
	}
}

func TestAChangeFailsSoonWhenARankIsShortOfDescriptors(t *testing.T) {
	for _, call := range []string{"split", "shrink", "repair"} {
		// Rank 0 needs a descriptor for each of the others at the rendezvous, and they need one each.
		for _, c := range []struct{ short, spare int }{{0, 0}, {0, 3}, {3, 0}, {5, 0}} {
			t.Run(fmt.Sprintf("%s/rank %d has %d spare", call, c.short, c.spare), func(t *testing.T) {
				t.Parallel()
				j := overTCP(t, 6).init().verify()
				short := j[c.short : c.short+1]
				short.do(order{Do: "limit descriptors", Count: c.spare, Yes: true})
				j.tell(order{Do: call, Time: 30 * time.Second})
				if call == "repair" {
					short.fail("evicted", "ulimit -n")
					if r := j.without(c.short).succeed()[0]; slices.Contains(r.Previous, c.short) {
						t.Errorf("the ranks %v went on", r.Previous)
					}
					j.without(c.short).verify()
					return
				}
				j.failSoon()
				short.do(order{Do: "limit descriptors", Count: 1000})
				j.do(order{Do: call})
				j.verify()
			})
		}
	}
}

func TestASplitFailsSoonWhenARankIsShortOfDescriptorsForItsNewNeighbours(t *testing.T) {
	t.Parallel()
	j := overTCP(t, 20).init()
	split := func() {
		for rank, p := range j {
			p.tell(order{Do: "split", Key: rank * 7 % len(j), Time: 30 * time.Second})
		}
	}
	j.do(order{Do: "split", Color: -1})                            // makes the links that a Split needs on the parent
	j[3:4].do(order{Do: "limit descriptors", Count: 2, Yes: true}) // enough for the rendezvous
	split()
	j.failSoon()
	j[3:4].do(order{Do: "limit descriptors", Count: 1000})
	split()
	j.succeed()
	j.do(order{Do: "sum", Count: 1})
}

func TestAnOperationFailsSoonWhenItsLinksNeedTooManyDescriptors(t *testing.T) {
	t.Parallel()
	j := overTCP(t, 6).init()
	j[2:3].do(order{Do: "limit descriptors", Count: 1, Yes: true})
	j.tell(order{Do: "exercise", Count: 1, Time: 30 * time.Second})
	j.failSoon()
}
