package rdma_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/testutil/rdmahost"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
)

// cluster is two made-up hosts on a fake fabric. Its tests run whole communicators on the strict fake of libibverbs.
type cluster struct {
	*verbstest.Fabric
	t       *testing.T
	hosts   [2]*verbstest.Host
	systems [2]*verbs.System
}

// newCluster also checks, when the test ends, that nothing is left open on the hosts.
func newCluster(t *testing.T, newHost func(*verbstest.Fabric) *verbstest.Host) *cluster {
	t.Parallel()
	c := &cluster{Fabric: verbstest.NewFabric(t), t: t}
	for i := range c.hosts {
		host := newHost(c.Fabric)
		t.Cleanup(func() { c.await("the devices are closed", func() bool { return host.Open() == verbstest.Objects{} }) })
		c.hosts[i], c.systems[i] = host, rdmahost.System(t, host)
		t.Cleanup(func() {
			c.await("all but the devices is closed", func() bool { return host.Open().QPs+host.Open().MRs == 0 })
		})
	}
	return c
}

var (
	dgx      = (*verbstest.Fabric).DGX
	sriov    = (*verbstest.Fabric).SRIOV
	frontEnd = (*verbstest.Fabric).FrontEnd
)

func routedRoCE(rails int) func(*verbstest.Fabric) *verbstest.Host {
	return func(f *verbstest.Fabric) *verbstest.Host { return f.RoutedRoCE(rails) }
}

func (c *cluster) await(what string, holds func() bool) {
	c.t.Helper()
	for began := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(began) > time.Minute {
			c.t.Fatalf("waited in vain until %s", what)
		}
	}
}

func (c *cluster) optionsOn(host int, more ...tutti.Option) []tutti.Option {
	return append([]tutti.Option{
		tutti.Option(settings.GiveRDMASystem(c.systems[host])), tutti.WithHostID(fmt.Sprint("host", host)),
		tutti.WithInterfaces("lo"), tutti.WithLogLevel(slog.LevelError),
	}, more...)
}

// start makes a communicator with the same number of ranks on each host. Those of the first host come first.
func (c *cluster) start(ranksPerHost int, more ...tutti.Option) group {
	id, err := tutti.NewID(tutti.WithInterfaces("lo"))
	must(c.t, err)
	ctx := bounded(c.t)
	return derive(c.t, 2*ranksPerHost, func(rank int) (*tutti.Comm, error) {
		return tutti.Init(ctx, id, 2*ranksPerHost, rank, c.optionsOn(rank/ranksPerHost, more...)...)
	})
}

// large is the count of an AllReduce that takes many rounds.
const large = 1 << 19

// mustBeOn runs one AllReduce, and checks the path of rank 0's link after it.
func (g group) mustBeOn(t *testing.T, path string) {
	t.Helper()
	must(t, g.sum(bounded(t), large)...)
	if g.path() != path {
		t.Fatalf("the link is on %q, want %q", g.path(), path)
	}
}

// onRails returns the path of a link on some of the adapters mlx5_N.
func onRails(numbers ...int) string {
	path := []string{"rdma"}
	for _, n := range numbers {
		path = append(path, fmt.Sprintf("mlx5_%d:1", n))
	}
	return strings.Join(path, " ")
}

// mustShareEqually checks that during a call each of some adapters sends within 10% of an equal share.
func mustShareEqually(t *testing.T, adapters []*verbstest.Adapter, during func()) {
	t.Helper()
	sent := make([]int64, len(adapters))
	for i, a := range adapters {
		sent[i] = -a.Sent()
	}
	during()
	var total int64
	for i, a := range adapters {
		sent[i] += a.Sent()
		total += sent[i]
	}
	var shares []string
	for i, a := range adapters {
		share := float64(sent[i]) * float64(len(adapters)) / float64(total)
		shares = append(shares, fmt.Sprintf("%.3f", share))
		if !(share > 0.9 && share < 1.1) {
			t.Errorf("%s sent %.2f of an equal share", a.Name, share)
		}
	}
	t.Logf("the shares of %d bytes: %v", total, shares)
}

// inTheMiddle starts an AllReduce, calls strike once some of its data has crossed the fabric, and returns how long it then took.
// It holds the first host's adapters back until then, so that the AllReduce cannot end first.
func (c *cluster) inTheMiddle(g group, strike func()) time.Duration {
	c.t.Helper()
	sent := func() (total int64) {
		for _, a := range c.hosts[0].Adapters() {
			total += a.Sent()
		}
		return total
	}
	throttle := func(bytesPerSecond int) {
		for _, a := range c.hosts[0].Adapters() {
			a.Throttle(bytesPerSecond)
		}
	}
	throttle(2 << 20)
	before, ended := sent(), make(chan []error, 1)
	go func() { ended <- g.sum(bounded(c.t), large) }()
	c.await("the AllReduce is under way", func() bool { return sent() > before+100<<10 || len(ended) > 0 })
	strike()
	began := time.Now()
	throttle(0)
	must(c.t, <-ended...)
	return time.Since(began)
}
