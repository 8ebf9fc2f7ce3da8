// Package install is for tests that install the Python package as its users would.
package install

import (
	"log"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// cache is where the adapters for PyTorch are built.
var cache string

// Run runs a command outside the checkout.
func Run(t *testing.T, words ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "PIP_NO_INDEX=1", "PIP_NO_CACHE_DIR=1", "PYTHONDONTWRITEBYTECODE=1", "TUTTI_IFACE=lo")
	cmd.Env = append(cmd.Env, "XDG_CACHE_HOME="+cache, "GOCACHE="+goCache())
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(words, " "), err, output)
	}
	return string(output)
}

// goCache returns Go's own cache, which would otherwise move with XDG_CACHE_HOME.
var goCache = sync.OnceValue(func() string {
	path, _ := exec.Command("go", "env", "GOCACHE").Output() // Without it, Go only builds more slowly.
	return strings.TrimSpace(string(path))
})

// Checkout returns a copy of the checkout that is a repository of its own.
func Checkout(t *testing.T, root string) string {
	if testing.Short() {
		t.Skip("the library is built without the race detector")
	}
	for _, program := range []string{"make", "cc", "c++"} {
		need.Program(t, program)
	}
	return need.Snapshot(t, root)
}

// NewEnvironment returns the Python of a new virtual environment that also sees all of another's packages.
func NewEnvironment(t *testing.T, base string) (python string) {
	t.Helper()
	const siteOf = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
	directory := t.TempDir()
	Run(t, base, "-m", "venv", "--without-pip", directory)
	python = directory + "/bin/python"
	err := os.WriteFile(Run(t, python, "-c", siteOf)+"/base.pth", []byte(Run(t, base, "-c", siteOf)), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	return python
}

// Main runs tests with a cache of their own, which they share since each adapter takes a while to build.
func Main(m *testing.M) {
	var err error
	if cache, err = os.MkdirTemp("", "tutti-adapters"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(cache)
	m.Run()
}
