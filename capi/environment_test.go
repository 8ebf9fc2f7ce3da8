//go:build cgo

package main

import (
	"fmt"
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

// setVariables sets NAME=value pairs that have spaces between them.
func setVariables(t *testing.T, variables string) {
	for entry := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(entry, "=")
		t.Setenv(name, value)
	}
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
			setVariables(t, row.variables)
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

func TestFabricVariablesAreReadAsJobScriptsHaveThem(t *testing.T) {
	for _, row := range []struct {
		variables string // alternatives, between bars
		want      string // among the fields of Values
	}{
		{`NCCL_IB_TC=106|NCCL_IB_TC=0x6A|NCCL_IB_TC="106"|NCCL_IB_TC=106#RoCE|NCCL_IB_TC=0152`, "RDMATrafficClass:106"},
		{"NCCL_IB_TC=-1|NCCL_IB_TC=|NCCL_IB_TC=999 TUTTI_RDMA_TRAFFIC_CLASS=0", "RDMATrafficClass:0"},
		{"NCCL_IB_SL=5", "RDMAServiceLevel:5"},
		{"NCCL_IB_SL=-1", "RDMAServiceLevel:0"},
		{"NCCL_IB_PKEY=2|NCCL_IB_PKEY=0x2", "RDMAPKeyIndex:2"},
		{"NCCL_IB_PKEY=0x8001 NCCL_IB_DISABLE=1|NCCL_IB_PKEY=0x8001 TUTTI_TLS=on", "RDMAPKeyIndex:0"},
		{"NCCL_IB_TIMEOUT=22|NCCL_IB_TIMEOUT=22s|NCCL_IB_TIMEOUT=50 TUTTI_RDMA_TIMEOUT=22", "RDMATimeout:22"},
		{"NCCL_IB_TIMEOUT=0", "RDMATimeout:0"},
		{"NCCL_IB_TIMEOUT=31|NCCL_IB_TIMEOUT=50|NCCL_IB_TIMEOUT=3600|NCCL_IB_TIMEOUT=-1", "RDMATimeout:31"},
		{"NCCL_IB_TIMEOUT=|NCCL_IB_TIMEOUT=long", "RDMATimeout:20"},
		{"NCCL_IB_RETRY_CNT=0", "RDMARetries:0"},
		{"NCCL_IB_RETRY_CNT=|NCCL_IB_RETRY_CNT=13|NCCL_IB_RETRY_CNT=-1|NCCL_IB_RETRY_CNT=many", "RDMARetries:7"},
		{"NCCL_NET_GDR_LEVEL=LOC|NCCL_NET_GDR_LEVEL=0|NCCL_NET_GDR_LEVEL=SYS TUTTI_GPUDIRECT=off", "GPUDirect:off"},
		{"NCCL_NET_GDR_LEVEL=PHB|NCCL_NET_GDR_LEVEL=sys|NCCL_NET_GDR_LEVEL=3|NCCL_NET_GDR_LEVEL=10", "GPUDirect:on"},
		{"NCCL_NET_GDR_LEVEL=|NCCL_NET_GDR_LEVEL=PIX|NCCL_NET_GDR_LEVEL=2|NCCL_NET_GDR_LEVEL=-1", "GPUDirect:auto"},
	} {
		for variables := range strings.SplitSeq(row.variables, "|") {
			t.Run(variables, func(t *testing.T) {
				setVariables(t, variables)
				if got := fmt.Sprintf("%+v", loaded(t)); !strings.Contains(got, row.want+" ") {
					t.Errorf("got %s, want %s", got, row.want)
				}
			})
		}
	}
}

func TestABadRouteNamesNCCLsVariable(t *testing.T) {
	for variable, want := range map[string]string{
		"NCCL_IB_TC=256":          `NCCL_IB_TC is "256": want a whole number from 0 to 255`,
		"NCCL_IB_SL=high":         `NCCL_IB_SL is "high": want a whole number from 0 to 15`,
		"NCCL_IB_PKEY=0x8001":     `NCCL_IB_PKEY is "0x8001": want the index`,
		"NCCL_IB_GID_INDEX=three": `NCCL_IB_GID_INDEX is "three"`,
	} {
		t.Run(variable, func(t *testing.T) {
			setVariables(t, variable)
			if _, err := environment(); !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v, want %s", err, want)
			}
		})
	}
}
