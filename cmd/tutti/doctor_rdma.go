package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/rdma"
)

func examineRDMA(config *verbs.Config) finding {
	ports, err := rdma.Probe()
	if err != nil {
		const remedy = "if there is an adapter, install libibverbs and its provider, load ib_uverbs, and check TUTTI_RDMA_DEVICES"
		return found("rdma", false, remedy, err.Error())
	}
	var details []string
	for rail, p := range ports {
		kind := "InfiniBand"
		if p.RoCE {
			kind = "RoCE"
		}
		line := fmt.Sprintf("rail %d is %s: %s, %d Gbit/s, GID %d is %v", rail, p.Name, kind, p.Gbps, p.GIDIndex, p.GID)
		if p.Slow {
			line += "; slow, so only a last resort"
		}
		if p.Err != nil {
			line += "; unusable: " + p.Err.Error()
		}
		details = append(details, line)
	}
	details = append(details, config.Down()...)
	if _, limited := config.System.MemlockLimit(); limited {
		details = append(details, "memlock is limited, so the CPU copies all host memory that crosses the network: set ulimit -l unlimited")
	}
	usable := slices.ContainsFunc(ports, func(p rdma.Port) bool { return p.Err == nil })
	return found("rdma", usable, "set ulimit -l unlimited, and give this user access to the devices", details...)
}

// examineGPUDirect tests whether the adapters of the GPU with an ordinal can use its memory.
func examineGPUDirect(ordinal int) finding {
	device, err := cuda.Open(ordinal, cuda.RequireGPU)
	if err != nil {
		return found("gpudirect", false, "", "there is no usable GPU")
	}
	values, err := settings.Resolve(nil, []tutti.Option{cuda.WithDevice(device)})
	if err != nil || !values.Transports.Has(kind.RDMA) {
		return found("gpudirect", false, "", "RDMA is ruled out")
	}
	provider := verbs.Provider{Config: *network.RDMA(values), GPU: values.Device.(*gpu.Device).ForAdapters}
	if err := provider.ReachesGPU(); err != nil {
		return found("gpudirect", false, "", err.Error(), "device memory crosses the network from pinned host memory")
	}
	return found("gpudirect", true, "", fmt.Sprintf("a test with data has passed on GPU%d", ordinal))
}

// localRank says which RDMA ports one of this machine's ranks would take.
type localRank struct {
	Rank  int      `json:"local_rank"`
	GPU   string   `json:"gpu,omitempty"`
	Rails []string `json:"rails"`
	Why   string   `json:"why"`
}

// assignPorts gives ports to some ranks, which take the GPUs in turn. By default there is a rank for each GPU, or else one.
func assignPorts(config *verbs.Config, gpus []topo.GPU, ranks int) []localRank {
	if ranks == 0 {
		ranks = max(len(gpus), 1)
	}
	cores := slices.Repeat([][]byte{sys.Affinity().Bytes()}, ranks)
	assigned := []localRank{}
	for rank := range ranks {
		r, claim := localRank{Rank: rank}, topo.Claim{Cores: cores, Index: rank}
		if len(gpus) > 0 {
			r.GPU, claim.GPU = fmt.Sprint("GPU", rank%len(gpus)), gpus[rank%len(gpus)].Address
		}
		r.Rails, r.Why = config.Taken(claim)
		if r.Rails == nil {
			break
		}
		assigned = append(assigned, r)
	}
	return assigned
}

func printLocalRanks(out io.Writer, ranks []localRank) {
	if len(ranks) == 0 {
		return
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(w, "RDMA ports of local ranks")
	for _, r := range ranks {
		place := "no GPU"
		if r.GPU != "" {
			place = r.GPU
		}
		_, _ = fmt.Fprintf(w, "  rank %d\t%s\t%s\t%s\n", r.Rank, place, strings.Join(r.Rails, " "), r.Why)
	}
	_ = w.Flush()
}
