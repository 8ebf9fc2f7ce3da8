//go:build cgo

package main

import (
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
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

// loaded returns the settings that the variables stand for.
func loaded(t *testing.T) *settings.Values {
	options, err := environment()
	values, bad := settings.Resolve(nil, options)
	if err != nil || bad != nil {
		t.Fatal(err, bad)
	}
	return values
}

func TestSwitchesAreReadAsPeopleTypeThem(t *testing.T) {
	for _, row := range []struct {
		variables string
		ipc, rdma bool
	}{
		{"NCCL_P2P_DISABLE=1", false, true},
		{"NCCL_P2P_DISABLE=True", false, true},
		{`NCCL_P2P_DISABLE="1"`, false, true},
		{"NCCL_P2P_DISABLE=0x1", false, true},
		{"NCCL_P2P_DISABLE=1#off", false, true},
		{"NCCL_P2P_DISABLE=1.0", false, true},
		{"NCCL_P2P_DISABLE=None", true, true},
		{"NCCL_P2P_DISABLE=0", true, true},
		{"NCCL_P2P_DISABLE=1 TUTTI_CUDA_IPC=on", true, true},
		{"NCCL_P2P_DISABLE=0 NCCL_P2P_LEVEL=loc", false, true},
		{"NCCL_P2P_LEVEL=0", false, true},
		{"NCCL_P2P_LEVEL=SYS", true, true},
		{"NCCL_IB_DISABLE=false", true, true},
		{"NCCL_IB_DISABLE=yes", true, false},
		{"NCCL_NET=Socket", true, false},
	} {
		t.Run(row.variables, func(t *testing.T) {
			for entry := range strings.FieldsSeq(row.variables) {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			if v := loaded(t); v.IPC != row.ipc || v.Transports.Has(kind.RDMA) != row.rdma {
				t.Errorf("IPC is %v and RDMA is %v", v.IPC, v.Transports.Has(kind.RDMA))
			}
		})
	}
}

func TestRDMAVariablesYieldToTuttis(t *testing.T) {
	t.Setenv("NCCL_IB_DISABLE", "1")
	t.Setenv("NCCL_IB_GID_INDEX", "3")
	if v := loaded(t); v.Transports.Has(kind.RDMA) || v.RDMAGID != 3 {
		t.Errorf("got %+v", v)
	}
	t.Setenv("NCCL_IB_DISABLE", "0")
	t.Setenv("TUTTI_RDMA_GID", "5")
	if v := loaded(t); !v.Transports.Has(kind.RDMA) || v.RDMAGID != 5 {
		t.Errorf("got %+v", v)
	}
	t.Setenv("NCCL_IB_HCA", "=none")
	if loaded(t).Transports.Has(kind.RDMA) {
		t.Error("RDMA is on with no device left")
	}
}
