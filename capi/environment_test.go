//go:build cgo

package main

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/settings"
)

func TestFiltersOfPorts(t *testing.T) {
	ports := []string{"mlx5_0:1", "mlx5_1:1", "mlx5_1:2", "mlx5_10:1"}
	for filter, want := range map[string]string{
		"mlx5_1": "mlx5_1:1,mlx5_1:2,mlx5_10:1", "=mlx5_1": "mlx5_1:1,mlx5_1:2", "=mlx5_1:2,mlx5_0": "mlx5_1:2,mlx5_0:1",
		"^mlx5_1": "mlx5_0:1", "^=mlx5_1,mlx5_0:2": "mlx5_0:1,mlx5_10:1", "rxe": "",
	} {
		if got := choose(filter, ports); got != want {
			t.Errorf("%s leaves %q, want %q", filter, got, want)
		}
	}
}

func TestRDMAVariablesYieldToTuttis(t *testing.T) {
	load := func() *settings.Values {
		options, err := environment()
		values, bad := settings.Resolve(nil, options)
		if err != nil || bad != nil {
			t.Fatal(err, bad)
		}
		return values
	}
	t.Setenv("NCCL_IB_DISABLE", "1")
	t.Setenv("NCCL_IB_GID_INDEX", "3")
	if v := load(); v.RDMA || v.Rails.GID != 3 {
		t.Errorf("got %+v", v)
	}
	t.Setenv("NCCL_IB_DISABLE", "0")
	t.Setenv("TUTTI_RDMA_GID", "5")
	if v := load(); !v.RDMA || v.Rails.GID != 5 {
		t.Errorf("got %+v", v)
	}
	t.Setenv("NCCL_IB_HCA", "=none")
	if load().RDMA {
		t.Error("RDMA is on with no device left")
	}
}
