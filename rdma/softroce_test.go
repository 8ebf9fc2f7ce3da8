//go:build guest

package rdma_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/fault"
	"github.com/tutti-ccl/tutti/rdma"
)

// These tests need the devices of guest.sh. Ranks take the two ends of its rails in turn, each as a host of its own.

func optionsOf(rank int, more ...tutti.Option) []tutti.Option {
	end := string("ab"[rank%2])
	return append([]tutti.Option{
		tutti.WithRDMADevices("rxe0"+end, "rxe1"+end), tutti.WithHostID(fmt.Sprint(rank)), tutti.WithTransports("rdma"),
		tutti.WithSilenceLimit(20 * time.Second), tutti.WithLogLevel(slog.LevelError),
	}, more...)
}

func start(t testing.TB, ranks int, more ...tutti.Option) group {
	id, err := tutti.NewID()
	must(t, err)
	ctx := bounded(t)
	return derive(t, ranks, func(rank int) (*tutti.Comm, error) {
		return tutti.Init(ctx, id, ranks, rank, optionsOf(rank, more...)...)
	})
}

const bothRails = "rdma rxe0a:1 rxe1a:1"

func TestInGuestEveryCollectiveAndAGrowAndShrink(t *testing.T) {
	ctx, g := bounded(t), start(t, 2)
	id, err := g[1].GrowID()
	must(t, err)
	grown := derive(t, 3, func(rank int) (*tutti.Comm, error) {
		if rank == 2 {
			return tutti.Join(ctx, id, 3, rank, optionsOf(rank)...)
		}
		return g[rank].Grow(ctx, id, 3)
	})
	for _, n := range []int{0, 1, 30_001} {
		must(t, grown.each(func(rank int, c *tutti.Comm) (err error) {
			input := func(rank, i int) int { return (rank + 1) * (i + 7) }
			all, dst, counts := values(3*n, func(i int) int { return input(rank, i) }), make([]int, 3*n), []int{n, n, n}
			run := func(length int, want func(int) int, ops ...tutti.Op) {
				clear(dst)
				if err == nil {
					if err = c.Do(ctx, ops...); err == nil && !slices.Equal(dst[:length], values(length, want)) {
						err = fmt.Errorf("rank %d has a wrong result from %+v", rank, ops[0])
					}
				}
			}
			total, gathered := func(i int) int { return 6 * (i + 7) }, func(i int) int { return input(i/n, i%n) }
			atRoot := 3 * n * (rank / 2)
			run(3*n, total, tutti.AllReduce(dst, all, tutti.Sum), tutti.Barrier())
			run(atRoot, total, tutti.Reduce(dst, all, tutti.Sum, 2))
			run(n, func(i int) int { return total(rank*n + i) }, tutti.ReduceScatter(dst[:n], all, tutti.Sum))
			run(3*n, func(i int) int { return input(1, i) }, tutti.Broadcast(dst, all, 1))
			run(3*n, gathered, tutti.AllGather(dst, all[:n]))
			run(atRoot, gathered, tutti.GatherV(dst, all[:n], counts, nil, 2))
			run(n, func(i int) int { return input(0, rank*n+i) }, tutti.Scatter(dst[:n], all, 0))
			run(3*n, func(i int) int { return input(i/n, rank*n+i%n) }, tutti.AllToAll(dst, all))
			run(3*n, func(i int) int { return input((rank+2)%3, i) }, tutti.Send(all, (rank+1)%3, 0), tutti.Recv(dst, (rank+2)%3, 0))
			return err
		})...)
	}
	grown.mustTake(t, bothRails)
	shrunk := derive(t, 2, func(rank int) (*tutti.Comm, error) { return grown[rank+1].Shrink(ctx, []int{0}) })
	shrunk.mustTake(t, "rdma rxe0b:1 rxe1b:1")
}

func packetsSentBy(t *testing.T, device string) (packets int) {
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/sent_pkts")
	must(t, err)
	_, err = fmt.Sscan(string(text), &packets)
	must(t, err)
	return packets
}

func TestInGuestTwoRanksOnEachHostTakeARailEach(t *testing.T) {
	id, err := tutti.NewID()
	must(t, err)
	ctx := bounded(t)
	g := derive(t, 4, func(rank int) (*tutti.Comm, error) {
		host := []tutti.Option{tutti.WithHostID(fmt.Sprint(rank % 2)), tutti.WithTransports("shm", "rdma")}
		return tutti.Init(ctx, id, 4, rank, optionsOf(rank, host...)...)
	})
	before := [2]int{packetsSentBy(t, "rxe0a"), packetsSentBy(t, "rxe1a")}
	const size = 8 << 20
	must(t, g.sum(ctx, size/8)...)
	for rail, rank := range []int{0, 2} {
		device := fmt.Sprintf("rxe%da", rail)
		packets := packetsSentBy(t, device) - before[rail]
		t.Logf("%s sent %d packets", device, packets)
		if rails := g[rank].Links()[0].Rails; !slices.Equal(rails, []string{device + ":1"}) || packets < size/2/4096 {
			t.Errorf("rank %d is on %v", rank, rails)
		}
	}
}

func TestInGuestShareableBuffersAreNotCopied(t *testing.T) {
	start(t, 2).mustNotCopyShareableBuffers(t)
}

func setLink(t *testing.T, device, state string) {
	must(t, exec.Command("/sbin/ip", "link", "set", device, state).Run())
}

func TestInGuestRailsGoDownOneAfterTheOtherAndComeBack(t *testing.T) {
	ctx, g := bounded(t), start(t, 2, tutti.WithTransports("rdma", "tcp"))
	g.mustTake(t, bothRails)
	for _, step := range [][2]string{{"eth0a", "rdma rxe1a:1"}, {"eth1b", "tcp"}} {
		before, ended := g[0].Links()[0].Stats.BytesSent, make(chan []error, 1)
		go func() { ended <- g.sum(ctx, 4<<20) }()
		for g[0].Links()[0].Stats.BytesSent < before+1<<20 && len(ended) == 0 {
			time.Sleep(time.Millisecond)
		}
		setLink(t, step[0], "down")
		defer setLink(t, step[0], "up")
		must(t, <-ended...)
		if g.path() != step[1] {
			t.Fatalf("with %s down, the sum ended on %s", step[0], g.path())
		}
	}
	setLink(t, "eth0a", "up")
	setLink(t, "eth1b", "up")
	g.mustTake(t, bothRails)
	t.Logf("%+v", g[0].Links())
}

func TestInGuestAThousandFaultsThatLeaveAPathLeaveResultsExact(t *testing.T) {
	var faults fault.Set
	rules := []fault.Rule{
		fault.PostSend(syscall.ENOMEM).Probability(0.12, 1), fault.PostRecv(syscall.EINVAL).Probability(0.04, 2),
		fault.Poll(12).Probability(0.08, 3), fault.Poll(10).Idle().Probability(0.08, 4),
		fault.Reset(fault.RDMA).Probability(0.03, 5), fault.Reset(fault.TCP).Probability(0.3, 6),
	}
	must(t, faults.Arm(rules...))
	ctx, g := bounded(t), start(t, 2, tutti.WithTransports("rdma", "tcp"), tutti.WithFaults(&faults))
	for round, total := 0, 0; total < 1000; round++ {
		must(t, g.sum(ctx, []int{1, 500, 20_000}[round%3])...)
		total = 0
		for _, rule := range rules {
			total += faults.Hits(rule)
		}
	}
	for _, rule := range rules {
		t.Logf("%v: %d", rule, faults.Hits(rule))
		if faults.Hits(rule) == 0 {
			t.Error("it never struck")
		}
	}
	t.Logf("%+v", g[0].Links())
	faults.Disarm()
	g.mustTake(t, bothRails)
}

func TestInGuestARailThatAlwaysFailsIsLeftOutAndWithNoneLeftBothEndsAreNamed(t *testing.T) {
	var faults fault.Set
	must(t, faults.Arm(fault.PostSend(syscall.EIO).Rail(0)))
	ctx, g := bounded(t), start(t, 2, tutti.WithFaults(&faults), tutti.WithSilenceLimit(6*time.Second))
	g.mustTake(t, "rdma rxe1a:1")
	must(t, faults.Arm(fault.Poll(12).Rail(1)))
	for _, err := range g.sum(ctx, 100_000) {
		if !errors.As(err, new(*tutti.PeerError)) || !strings.Contains(err.Error(), "the peer did not answer") ||
			!strings.Contains(err.Error(), "rxe1a:1 (10.0.1.1") || !strings.Contains(err.Error(), "rxe1b:1 (10.0.1.2") {
			t.Errorf("got %v", err)
		}
	}
}

func TestInGuestAWaitingRankSleepsAndLinksLeaveNothingBehind(t *testing.T) {
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		return len(open)
	}
	before := descriptors()
	t.Run("wait", func(t *testing.T) {
		ctx, g := bounded(t), start(t, 2)
		g.mustTake(t, bothRails)
		var usage [2]unix.Rusage
		waiting := g[0].Start(ctx, tutti.Barrier())
		must(t, unix.Getrusage(unix.RUSAGE_SELF, &usage[0]))
		time.Sleep(2 * time.Second)
		must(t, unix.Getrusage(unix.RUSAGE_SELF, &usage[1]), g[1].Do(ctx, tutti.Barrier()), waiting.Wait(ctx))
		used := time.Duration(usage[1].Utime.Nano() + usage[1].Stime.Nano() - usage[0].Utime.Nano() - usage[0].Stime.Nano())
		t.Log(used)
		if used > 1900*time.Millisecond { // spinning would take 2 s; emulation makes even wake-ups dear
			t.Errorf("two ranks used %v in a wait of 2 s", used)
		}
	})
	if after := descriptors(); after > before+12 { // each device keeps three
		t.Errorf("%d descriptors became %d", before, after)
	}
}

// It gives up root for good, and so comes last.
func TestInGuestALowMemlockLimitMeansTCPAndSaysWhy(t *testing.T) {
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}), syscall.Setuid(1000))
	start(t, 2, tutti.WithTransports("rdma", "tcp")).mustTake(t, "tcp")
	ports, err := rdma.Probe()
	must(t, err)
	if ports[0].Err == nil || !strings.Contains(ports[0].Err.Error(), "memlock limit of 64 KiB") {
		t.Errorf("got %+v", ports)
	}
	id, err := tutti.NewID()
	must(t, err)
	if _, err := tutti.Init(bounded(t), id, 2, 0, optionsOf(0)...); !errors.Is(err, tutti.ErrInvalidUsage) || !strings.Contains(err.Error(), "memlock") {
		t.Errorf("with only RDMA allowed: %v", err)
	}
}
