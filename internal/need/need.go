// Package need skips a test that this machine cannot run, and says why.
// With FAIL_ON_SKIP set, as in CI, it fails the test instead.
package need

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// Skip ends a test for want of something.
func Skip(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("FAIL_ON_SKIP") != "" {
		t.Fatal("needs", what)
	}
	t.Skip("needs", what)
}

// Program skips the test unless a program is on the PATH.
func Program(t testing.TB, name string) {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		Skip(t, "the program "+name)
	}
}

// Namespaces skips the test unless it may make network and mount namespaces.
func Namespaces(t testing.TB) {
	t.Helper()
	Program(t, "unshare")
	if exec.Command("unshare", "--net", "--mount", "true").Run() != nil {
		Skip(t, "root, to make namespaces")
	}
}

// DefaultSettings unsets every TUTTI_ variable, so that the caller's shell cannot change a test.
func DefaultSettings() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(strings.ToUpper(name), "TUTTI_") {
			_ = os.Unsetenv(name)
		}
	}
}
