package main

import (
	"os"
	"strings"

	"github.com/tutti-ccl/tutti/internal/settings"
)

// init gives the TUTTI_ variables their clean names. The command passes its environment on to ranks, and a shell between
// the two would drop a variable whose name has a byte-order mark. A variable with conflicting values is left for the
// ranks to refuse.
func init() {
	environment := settings.ReadEnvironment()
	for _, entry := range environment {
		written, _, _ := strings.Cut(entry, "=")
		name := settings.CleanName(written)
		if name == written || !strings.HasPrefix(name, "TUTTI_") {
			continue
		}
		value, err := environment.Lookup(name)
		if err == nil && os.Setenv(name, value) == nil {
			_ = os.Unsetenv(written) // cannot fail
		}
	}
}
