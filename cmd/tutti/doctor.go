package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/rdma"
)

// finding says whether a transport would be used here, and on what or why not.
type finding struct {
	Transport string   `json:"transport"`
	Usable    bool     `json:"usable"`
	Details   []string `json:"details"`
}

func doctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say which transports work on this machine, and why others do not",
		Long:  "Say which transports work on this machine with the present TUTTI_ variables, and why others do not. It sends nothing.",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			values, err := settings.Load(nil)
			if err != nil {
				return err
			}
			findings := []finding{
				examine("shm", values.Shm, examineShm), examine("rdma", values.RDMA, examineRDMA),
				examine("tcp", values.TCP, func() (bool, []string, error) {
					addresses, err := port.LocalAddresses(values.Interfaces)
					return true, []string{fmt.Sprint("on ", addresses)}, err
				}),
			}
			if asJSON {
				return json.NewEncoder(os.Stdout).Encode(map[string]any{"transports": findings})
			}
			for _, f := range findings {
				verdict := map[bool]string{true: "yes", false: "no"}[f.Usable]
				fmt.Printf("%-5s %-4s %s\n", f.Transport, verdict, strings.Join(f.Details, "\n           "))
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func examine(transport string, allowed bool, look func() (usable bool, details []string, err error)) finding {
	if !allowed {
		return finding{transport, false, []string{"TUTTI_TRANSPORT rules it out"}}
	}
	usable, details, err := look()
	if err != nil {
		return finding{transport, false, []string{err.Error()}}
	}
	return finding{transport, usable, details}
}

func examineShm() (bool, []string, error) {
	descriptors, err := shm.Create(2, false)
	if err != nil {
		return false, nil, err
	}
	defer descriptors.Close()
	segment, err := descriptors.Map(2, 0)
	if err == nil {
		segment.Close()
	}
	return true, []string{"between the ranks of this machine"}, err
}

func examineRDMA() (usable bool, details []string, err error) {
	ports, err := rdma.Probe()
	for rail, p := range ports {
		kind := map[bool]string{true: "RoCE", false: "InfiniBand"}[p.RoCE]
		line := fmt.Sprintf("rail %d is %s: %s, %d Gbit/s, GID %d is %v", rail, p.Name, kind, p.Gbps, p.GIDIndex, p.GID)
		if usable = usable || p.Err == nil; p.Err != nil {
			line += "; unusable: " + p.Err.Error()
		}
		details = append(details, line)
	}
	return usable, details, err
}
