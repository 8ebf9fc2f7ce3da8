package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// topologyReport is the part of doctor's output that says where the GPUs and the adapters are.
type topologyReport struct {
	GPUs       []gpuEntry     `json:"gpus"`
	HiddenGPUs int            `json:"hidden_gpus"`
	Adapters   []adapterEntry `json:"adapters"`
	Detail     string         `json:"detail,omitempty"` // what the driver could not tell
}

// deviceEntry is what is reported of both GPUs and adapters.
type deviceEntry struct {
	Name      string   `json:"name"`
	Address   string   `json:"pci_address,omitempty"`
	NUMANode  int      `json:"numa_node"`
	LinkSpeed float64  `json:"pcie_gt_per_s,omitempty"`
	LinkWidth int      `json:"pcie_width,omitempty"`
	Distances []string `json:"gpu_distances"` // by ordinal
}

type gpuEntry struct {
	deviceEntry
	Model          string `json:"model"`
	NearestAdapter string `json:"nearest_adapter,omitempty"`
}

type adapterEntry struct {
	deviceEntry
	RDMA       bool     `json:"rdma"`
	Interfaces []string `json:"interfaces,omitempty"`
	Up         bool     `json:"up"`
	Gbps       float64  `json:"gbit_per_s,omitempty"`
}

// examineTopology takes the results of topo.VisibleGPUs.
func examineTopology(gpus []topo.GPU, err error) topologyReport {
	r := reportTopology(topo.ReadHardware("/sys", gpus))
	if err != nil {
		r.Detail = cuda.Sanitize(err.Error())
	}
	return r
}

func reportTopology(h topo.Hardware) topologyReport {
	describe := func(name string, l topo.Location) deviceEntry {
		e := deviceEntry{name, l.Address.String(), l.NUMANode, l.LinkSpeed, l.LinkWidth, []string{}}
		for _, gpu := range h.GPUs {
			e.Distances = append(e.Distances, gpu.DistanceTo(l).String())
		}
		return e
	}
	r := topologyReport{GPUs: []gpuEntry{}, HiddenGPUs: len(h.HiddenGPUs), Adapters: []adapterEntry{}}
	for ordinal, gpu := range h.GPUs {
		e := gpuEntry{deviceEntry: describe(fmt.Sprint("GPU", ordinal), gpu.Location), Model: gpu.Model}
		if nearest, found := h.NearestAdapter(ordinal); found {
			e.NearestAdapter = nearest.Name
		}
		r.GPUs = append(r.GPUs, e)
	}
	for _, a := range h.Adapters {
		r.Adapters = append(r.Adapters, adapterEntry{describe(a.Name, a.Location), a.RDMA, a.Interfaces, a.Up, a.Gbps})
	}
	return r
}

func (r topologyReport) print(out io.Writer) {
	lines := []string{"found no GPU and no physical adapter"}
	if len(r.GPUs)+len(r.Adapters) > 0 {
		lines = slices.Concat(r.table(), r.legend())
	}
	if r.HiddenGPUs > 0 {
		lines = append(lines, fmt.Sprint("GPUs of this machine that CUDA does not show to this process: ", r.HiddenGPUs))
	}
	if r.Detail != "" {
		lines = append(lines, r.Detail)
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintf(w, "Topology\n  %s\n", strings.Join(lines, "\n  "))
	_ = w.Flush()
}

// table returns a heading and a row for each device, with tabs between the cells. Each GPU has a column of distances.
func (r topologyReport) table() []string {
	heading := []string{"device"}
	var rows []string
	for _, gpu := range r.GPUs {
		heading = append(heading, gpu.Name)
		rows = append(rows, gpu.row(fmt.Sprintf("%s; nearest adapter: %s", gpu.Model, cmp.Or(gpu.NearestAdapter, "none"))))
	}
	for _, adapter := range r.Adapters {
		rows = append(rows, adapter.row(adapter.summary()))
	}
	heading = append(heading, "PCI address", "NUMA", "PCIe link", "details")
	return slices.Insert(rows, 0, strings.Join(heading, "\t"))
}

func (e deviceEntry) row(details string) string {
	node, link := "?", "?"
	if e.NUMANode >= 0 {
		node = fmt.Sprint(e.NUMANode)
	}
	if e.LinkSpeed > 0 && e.LinkWidth > 0 {
		link = fmt.Sprintf("%g GT/s x%d", e.LinkSpeed, e.LinkWidth)
	}
	return strings.Join(slices.Concat([]string{e.Name}, e.Distances, []string{cmp.Or(e.Address, "?"), node, link, details}), "\t")
}

func (a adapterEntry) summary() string {
	kind, state := "no RDMA", "down"
	if a.RDMA {
		kind = "RDMA"
	}
	if a.Gbps > 0 {
		state = fmt.Sprintf("%g Gbit/s", a.Gbps)
	} else if a.Up {
		state = "up"
	}
	return strings.Join(append([]string{kind, state}, a.Interfaces...), ", ")
}

var distanceMeanings = [...]string{
	topo.NVLink:          "over NVLink",
	topo.PIX:             "through at most one PCIe switch",
	topo.PXB:             "through several PCIe switches",
	topo.PHB:             "through a CPU's PCIe host bridge",
	topo.NODE:            "between the host bridges of one NUMA node",
	topo.SYS:             "between NUMA nodes, which is the slowest path",
	topo.UnknownDistance: "the kernel does not say",
}

// legend explains the distances that the table holds, from the nearest.
func (r topologyReport) legend() (lines []string) {
	var shown []string
	for _, gpu := range r.GPUs {
		shown = append(shown, gpu.Distances...)
	}
	for _, adapter := range r.Adapters {
		shown = append(shown, adapter.Distances...)
	}
	for d := topo.NVLink; d <= topo.UnknownDistance; d++ {
		if slices.Contains(shown, d.String()) {
			lines = append(lines, fmt.Sprintf("%-4v = %s", d, distanceMeanings[d]))
		}
	}
	return lines
}
