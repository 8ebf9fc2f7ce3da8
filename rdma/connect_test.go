package rdma_test

import (
	"log"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
	"github.com/tutti-ccl/tutti/rdma"
)

func (g group) mustNotHaveRetried(t *testing.T) {
	t.Helper()
	for rank, c := range g {
		if stats := c.Links()[0].Stats; stats.Retries+stats.Recoveries > 0 {
			t.Errorf("rank %d: %+v", rank, stats)
		}
	}
}

func TestEightRailsConnectAtOnceThoughEachNeighbourIsUnresolvedAtFirst(t *testing.T) {
	c := newCluster(t, routedRoCE(8))
	for _, host := range c.hosts {
		for _, a := range host.Adapters() {
			a.FailResolutions(2)
		}
	}
	g := c.start(1)
	g.mustBeOn(t, onRails(0, 1, 2, 3, 4, 5, 6, 7))
	if stats := g[0].Links()[0].Stats; stats.Retries > 0 {
		t.Errorf("%+v", stats)
	}
}

func TestRailsThatNeverResolveLeaveTimeForTCP(t *testing.T) {
	c := newCluster(t, routedRoCE(8))
	for _, a := range c.hosts[1].Adapters() {
		a.BlackHole(true)
	}
	g := c.start(1, tutti.WithSilenceLimit(shortSilence))
	g.mustBeOn(t, "tcp")
	if stats := g[0].Links()[0].Stats; stats.Retries > 0 {
		t.Errorf("the first attempt did not reach TCP: %+v", stats)
	}
}

func TestAGIDIndexForRoCELeavesInfiniBandPortsAlone(t *testing.T) {
	c := newCluster(t, dgx)
	c.start(1, tutti.WithRDMAGID(3)).mustBeOn(t, onRails(0, 1, 2, 3, 4, 5, 6, 7))
}

func TestVirtualFunctionsGetAGlobalRouteHeader(t *testing.T) {
	newCluster(t, sriov).start(1).mustBeOn(t, onRails(0, 1))
}

func TestTheTrafficClassAndServiceLevelMarkEveryByte(t *testing.T) {
	c := newCluster(t, routedRoCE(2))
	c.start(1, tutti.WithRDMATrafficClass(106), tutti.WithRDMAServiceLevel(3)).mustBeOn(t, onRails(0, 1))
	if classes, levels := c.BytesByTrafficClass(), c.BytesByServiceLevel(); len(classes)+len(levels) != 2 || classes[106] == 0 || levels[3] == 0 {
		t.Errorf("the bytes went by the classes %v and the levels %v", classes, levels)
	}
}

func TestAPartitionIsReachedByItsKeysIndex(t *testing.T) {
	c := newCluster(t, sriov)
	c.Partition(1)
	c.start(1, tutti.WithRDMAPKeyIndex(1)).mustBeOn(t, onRails(0, 1))
	ports, err := rdma.Probe(c.optionsOn(0, tutti.WithRDMAPKeyIndex(1000))...)
	if err != nil || ports[0].Err == nil || !strings.Contains(ports[0].Err.Error(), "TUTTI_RDMA_PKEY_INDEX is 1000") {
		t.Errorf("got %+v and %v", ports, err)
	}
}

func TestQueuePairsRetryAsLongAsNCCLsUnlessTheSettingsSayOtherwise(t *testing.T) {
	c := newCluster(t, sriov)
	for want, options := range map[[2]int][]tutti.Option{{20, 7}: nil, {22, 5}: {tutti.WithRDMATimeout(22), tutti.WithRDMARetries(5)}} {
		c.start(1, options...).mustBeOn(t, onRails(0, 1))
		if timeout, retries := c.hosts[0].Adapters()[0].LastTimeout(); [2]int{timeout, retries} != want {
			t.Errorf("got %d and %d, want %v", timeout, retries, want)
		}
	}
}

func TestPortsPairByRailWhateverTheirAddresses(t *testing.T) {
	c := newCluster(t, routedRoCE(4))
	c.IsolateRails()
	g := c.start(1)
	g.mustBeOn(t, onRails(0, 1, 2, 3))
	g.mustNotHaveRetried(t)
}

func TestPortsThatAreCabledCrosswiseFindEachOther(t *testing.T) {
	c := newCluster(t, dgx)
	c.IsolateRails()
	c.hosts[1].Adapter("mlx5_1").SetRail(2)
	c.hosts[1].Adapter("mlx5_2").SetRail(1)
	g := c.start(1)
	mustShareEqually(t, c.hosts[0].Adapters(), func() { must(t, g.sum(bounded(t), 4*large)...) })
}

// warnings is a log that can be read while ranks write it.
type warnings struct {
	sync.Mutex
	text strings.Builder
}

func (w *warnings) Write(line []byte) (int, error) {
	w.Lock()
	defer w.Unlock()
	return w.text.Write(line)
}

func (w *warnings) has(text string) bool {
	w.Lock()
	defer w.Unlock()
	return strings.Contains(w.text.String(), text)
}

// The default logger is the whole process's, but no other test here lets its ranks warn.
func TestAWarningNamesARanksOwnPortThatIsDown(t *testing.T) {
	c := newCluster(t, routedRoCE(2))
	c.hosts[1].Adapter("mlx5_1").SetUp(false)
	var logged warnings
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	c.start(1, tutti.WithLogLevel(slog.LevelWarn)).mustBeOn(t, onRails(0))
	c.await("the warning comes", func() bool { return logged.has("at the peer, mlx5_1:1 is not active") })
}

func TestEFAIsSkippedAndProbeSaysWhy(t *testing.T) {
	c := newCluster(t, (*verbstest.Fabric).EFA)
	g := c.start(1)
	g.mustBeOn(t, "tcp")
	g.mustNotHaveRetried(t)
	_, err := rdma.Probe(c.optionsOn(0)...)
	if err == nil || !strings.Contains(err.Error(), "efa_0:1 is neither InfiniBand nor RoCE") {
		t.Error("got", err)
	}
	if attempts := c.hosts[0].Adapters()[0].Attempts(); attempts > 0 {
		t.Errorf("it was asked for %d queue pairs", attempts)
	}
}

// The fake fails the test if memory is registered first.
func TestForkIsPreparedForOnAKernelWithoutCopyOnFork(t *testing.T) {
	c := newCluster(t, sriov)
	c.hosts[0].LackCopyOnFork()
	c.start(1).mustBeOn(t, onRails(0, 1))
}
