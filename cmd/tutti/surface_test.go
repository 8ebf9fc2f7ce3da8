package main

import (
	"fmt"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tutti-ccl/tutti/internal/testutil/surface"
)

func usages(cmd *cobra.Command) []string {
	if cmd.Hidden {
		return nil
	}
	lines := []string{cmd.CommandPath()}
	add := func(f *pflag.Flag) {
		lines = append(lines, fmt.Sprintf("%s --%s %s", cmd.CommandPath(), f.Name, f.Value.Type()))
		if f.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("%s -%s is --%s", cmd.CommandPath(), f.Shorthand, f.Name))
		}
	}
	cmd.LocalFlags().VisitAll(add)
	cmd.InheritedFlags().VisitAll(add)
	for _, child := range cmd.Commands() {
		lines = append(lines, usages(child)...)
	}
	return lines
}

func TestTheSurfaceIsAsRecorded(t *testing.T) {
	surface.Check(t, "../../api/command.txt", usages(rootCommand()))
}
