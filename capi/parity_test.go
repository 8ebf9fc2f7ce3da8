//go:build cgo

package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// parityScenarios builds the scenarios of testdata/parity for host memory, and returns the program and their names.
// It uses NVIDIA's newest header, and the library under a prefix.
func parityScenarios(t *testing.T, library string) (program string, names []string) {
	sources, _ := filepath.Glob("testdata/parity/*.c")
	program = compile(t, "cc", sources, []string{"testdata/parity/memory/host.c", "testdata/scenario.c"}, newestHeader(t), libraryOf(library))
	return program, strings.Fields(run(t, program))
}

// playParity runs a scenario with no GPU and on loopback. If the scenario skips, it returns the reason.
func playParity(t *testing.T, program, name string, variables ...string) (skipped string) {
	const skipStatus = 77 // SKIPPED in scenario.h
	cmd := exec.CommandContext(t.Context(), program, name)
	cmd.Env = slices.Concat(os.Environ(), variables, []string{"CUDA_VISIBLE_DEVICES=", "NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0"})
	output, err := cmd.CombinedOutput()
	var exit *exec.ExitError
	if errors.As(err, &exit) && exit.ExitCode() == skipStatus {
		return strings.TrimSpace(string(output))
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return ""
}

func TestItBehavesAsNCCLDoes(t *testing.T) {
	install(t)
	program, names := parityScenarios(t, prefix)
	for layout, variables := range map[string][]string{"one host": nil, "separate hosts": {"PARITY_SEPARATE_HOSTS=1"}} {
		for _, name := range names {
			t.Run(layout+"/"+name, func(t *testing.T) {
				reason := playParity(t, program, name, variables...)
				if strings.Contains(reason, "on a GPU") {
					t.Skip(reason)
				}
				if reason != "" {
					t.Error(reason)
				}
			})
		}
	}
}

// This checks the scenarios themselves, as far as NVIDIA's library can run them with no GPU.
func TestNCCLBehavesAsTheScenariosSay(t *testing.T) {
	prefixes := nvidia(t)
	for i, theirs := range prefixes {
		program, names := parityScenarios(t, theirs)
		for _, name := range names {
			if !strings.HasPrefix(name, "no_gpu_") {
				continue
			}
			t.Run(filepath.Base(theirs)+"/"+name, func(t *testing.T) {
				reason := playParity(t, program, name)
				if reason == "" {
					return
				}
				if i == len(prefixes)-1 {
					t.Fatal("the newest library must run every scenario:", reason)
				}
				t.Skip(reason)
			})
		}
	}
}
