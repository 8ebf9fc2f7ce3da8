package e2e

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func (j job) links() (recoveries, failovers int) {
	for _, r := range j.do(order{Do: "count links"}) {
		recoveries, failovers = recoveries+r.Links.Recoveries, failovers+r.Links.Failovers
	}
	return recoveries, failovers
}

func TestConnectionsDestroyedFromOutsideLeaveResultsExact(t *testing.T) {
	t.Parallel()
	need.Program(t, "ss")
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(2), hosts[1].spawn(2)).init()
	j.tell(order{Do: "sum for a while", Count: 1 << 20, Time: 4 * time.Second})
	for i := 0; len(j[0].reports) == 0 && i < 1000; i++ {
		// Only this test's processes have sockets in that namespace.
		must(t, exec.Command("nsenter", append(hosts[i%2].enter()[1:], "ss", "--kill", "--tcp")...).Run())
		time.Sleep(50 * time.Millisecond)
	}
	sums := j.succeed()[0].Bytes
	recoveries, _ := j.links()
	if t.Logf("%d sums, %d recoveries", sums, recoveries); recoveries == 0 {
		need.Skip(t, "a kernel that lets ss destroy sockets")
	}
	j.verify().do(order{Do: "close and exit"})
}

func TestAJobOutlivesEachOfTwoCablesInTurn(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	hosts[0].connect(hosts[1], "eth1")
	for i, h := range hosts {
		h.bringUp("eth1", "198.51.100.N/24", i+1)
	}
	const quiet = "TUTTI_LOG=error" // a change of path is a warning
	j := slices.Concat(hosts[0].spawn(2, quiet), hosts[1].spawn(1, quiet)).init().verify()
	for _, cables := range [][2]string{{"eth1", "eth0"}, {"eth0", "eth1"}} {
		_, before := j.links()
		j.tell(order{Do: "sum for a while", Count: 1 << 18, Time: 4 * time.Second}) // longer than the silence limit
		time.Sleep(100 * time.Millisecond)
		hosts[1].ip("link set "+cables[0]+" up", "link set "+cables[1]+" down")
		j.succeed()
		if _, after := j.links(); after == before {
			t.Errorf("no link left %s", cables[1])
		}
	}
	j.verify()
}

func TestASlowPathIsNotTakenForASilentOne(t *testing.T) {
	t.Parallel()
	need.Program(t, "tc")
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(1), hosts[1].spawn(1)).init()
	shape := strings.Fields("tc qdisc add dev eth0 root tbf rate 1500kbit burst 4kb latency 20ms")
	must(t, exec.Command("nsenter", append(hosts[0].enter()[1:], shape...)...).Run())
	j.do(order{Do: "send", Count: 64 << 10}) // one frame, which takes three times as long as a stall
	if recoveries, _ := j.links(); recoveries > 0 {
		t.Errorf("%d recoveries", recoveries)
	}
}
