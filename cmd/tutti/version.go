package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// version is the release's number. A test keeps it equal to the one in pyproject.toml.
const version = "0.1.0"

func addVersionFlag(root *cobra.Command) {
	root.Version = fmt.Sprintf("%s (wire version %d)", version, wire.Version)
	root.SetVersionTemplate("tutti {{.Version}}\n")
	// Cobra would add the flag itself, but only at run time, and would take -v for it as well.
	root.Flags().Bool("version", false, "print the version and the wire version")
}
