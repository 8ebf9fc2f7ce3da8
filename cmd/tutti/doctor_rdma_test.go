package main

import (
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/rdmahost"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
)

func TestDoctorShowsWhichAdapterEachLocalRankTakesAndWhy(t *testing.T) {
	fabric := verbstest.NewFabric(t)
	want := func(host *verbstest.Host, gpus []topo.GPU, ranks int, want string) {
		t.Helper()
		var text strings.Builder
		printLocalRanks(&text, assignPorts(&verbs.Config{System: rdmahost.System(t, host), GID: -1}, gpus, ranks))
		if text.String() != want {
			t.Errorf("got\n%s", &text)
		}
	}
	dgx := fabric.DGX()
	dgx.Adapter("mlx5_7").SetUp(false)
	want(dgx, dgx.Sysfs.GPUs[5:], 0, `RDMA ports of local ranks
  rank 0  GPU0  mlx5_5:1                                                        nearest to its GPU (PIX)
  rank 1  GPU1  mlx5_6:1                                                        nearest to its GPU (PIX)
  rank 2  GPU2  mlx5_0:1 mlx5_1:1 mlx5_2:1 mlx5_3:1 mlx5_4:1 mlx5_5:1 mlx5_6:1  its own adapter mlx5_7:1 is down, so it spreads its load over the rest
`)
	azure := fabric.FrontEnd()
	want(azure, azure.Sysfs.GPUs[:1], 0, `RDMA ports of local ranks
  rank 0  GPU0  mlx5_ib0:1  nearest to its GPU (NODE)
`)
	want(fabric.SRIOV(), nil, 2, `RDMA ports of local ranks
  rank 0  no GPU  mlx5_0:1  all adapters are equally near, so the ranks take them in turn
  rank 1  no GPU  mlx5_1:1  all adapters are equally near, so the ranks take them in turn
`)
	want(fabric.EFA(), nil, 0, "")
}
