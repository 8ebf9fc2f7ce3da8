package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// diagnosis is the output of doctor.
type diagnosis struct {
	CPU        finding           `json:"cpu"`
	CUDA       gpuReport         `json:"cuda"`
	Transports []finding         `json:"transports"`
	GPUDirect  finding           `json:"gpudirect"`
	LocalRanks []localRank       `json:"local_ranks"`
	Interfaces []finding         `json:"interfaces"`
	Topology   topologyReport    `json:"topology"`
	Limits     []finding         `json:"limits"`
	Settings   map[string]string `json:"settings"`
}

// finding says whether something is in order, and if it is not, what to do.
type finding struct {
	Name    string   `json:"name"`
	Usable  bool     `json:"usable"`
	Details []string `json:"details"`
	Remedy  string   `json:"remedy,omitempty"`
}

type gpuReport struct {
	cuda.Report
	Remedy string `json:"remedy,omitempty"`
}

// found makes a finding whose text is safe to paste.
func found(name string, usable bool, remedy string, details ...string) finding {
	f := finding{Name: cuda.Sanitize(name), Usable: usable}
	for _, detail := range details {
		f.Details = append(f.Details, cuda.Sanitize(detail))
	}
	if !usable {
		f.Remedy = cuda.Sanitize(remedy)
	}
	return f
}

// maxLocalRanks is more than any machine runs.
const maxLocalRanks = 1024

func doctorCommand() *cobra.Command {
	var asJSON, requireGPU bool
	var ordinal, ranks int
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what works on this machine, and what to do about the rest",
		Long: `Say what works on this machine with the present TUTTI_ variables, and what to do about the rest.
Show the GPUs and network adapters, the distances between them, and which RDMA ports each local rank would take.
It sends nothing. Paths and secrets are left out, so the output is safe to paste.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			values, err := settings.Load(nil)
			if err != nil {
				return errors.New(cuda.Sanitize(err.Error()))
			}
			if ordinal < 0 {
				return errors.New("--gpu must not be negative")
			}
			if ranks < 0 || ranks > maxLocalRanks {
				return fmt.Errorf("--ranks must be from 1 to %d", maxLocalRanks)
			}
			d := diagnose(values, ordinal, ranks)
			if asJSON {
				encoder := json.NewEncoder(os.Stdout)
				encoder.SetEscapeHTML(false)
				err = encoder.Encode(d)
			} else {
				d.print()
			}
			if requireGPU && d.CUDA.Fallback != nil {
				return d.CUDA.Fallback
			}
			return err
		},
	}
	f := cmd.Flags()
	f.BoolVar(&asJSON, "json", false, "print JSON")
	f.BoolVar(&requireGPU, "require-gpu", false, "exit with 1 if the GPU cannot be used")
	f.IntVar(&ordinal, "gpu", 0, "which GPU to probe")
	f.IntVarP(&ranks, "ranks", "n", 0, "how many local ranks to give RDMA ports to (default one for each GPU)")
	return cmd
}

func (d *diagnosis) print() {
	gpu := finding{Name: "cuda", Usable: d.CUDA.Fallback == nil, Remedy: d.CUDA.Remedy}
	if gpu.Usable {
		gpu.Details = []string{fmt.Sprintf("%s, sm_%d", d.CUDA.Facts.Device, d.CUDA.Facts.Capability)}
	} else {
		gpu.Details = []string{fmt.Sprintf("%s: %s", d.CUDA.Fallback.Reason, d.CUDA.Fallback.Detail)}
	}
	for _, section := range []struct {
		title    string
		findings []finding
	}{
		{"Processors", []finding{d.CPU, gpu}}, {"Transports", append(slices.Clip(d.Transports), d.GPUDirect)},
		{"Interfaces", d.Interfaces}, {"Limits", d.Limits},
	} {
		fmt.Println(section.title)
		for _, f := range section.findings {
			lines := f.Details
			if f.Remedy != "" {
				lines = append(slices.Clip(lines), "remedy: "+f.Remedy)
			}
			verdict := "no"
			if f.Usable {
				verdict = "yes"
			}
			fmt.Printf("  %-10s %-4s %s\n", f.Name, verdict, strings.Join(lines, "\n"+strings.Repeat(" ", 18)))
		}
	}
	d.Topology.print(os.Stdout)
	printLocalRanks(os.Stdout, d.LocalRanks)
	fmt.Println("Settings")
	for _, s := range settings.Table {
		if text, set := d.Settings[s.Variable]; set {
			fmt.Printf("  %s=%s\n", s.Variable, text)
		}
	}
}
