// Package install helps tests to install the Python package as its users would. The tests of one binary share a
// cache directory, which Main creates, and run one at a time. All binaries share the adapters for PyTorch.
package install

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// cache holds the adapters for PyTorch and the build back end's wheels. Main sets it before any test runs.
var cache string

// buildWheels returns the directory of the only packages that pip may install besides tutti.
func buildWheels() string { return filepath.Join(cache, "wheels") }

// FetchBuildBackEnd downloads hatchling once, so that pip's isolated builds need no package index under Run.
func FetchBuildBackEnd(t *testing.T, python string) {
	t.Helper()
	if wheels, _ := os.ReadDir(buildWheels()); len(wheels) > 0 {
		return
	}
	download := exec.CommandContext(t.Context(), python, "-m", "pip", "download", "--quiet", "--dest", buildWheels(), "hatchling")
	if output, err := download.CombinedOutput(); err != nil {
		need.Skip(t, "hatchling from a package index: "+string(output))
	}
}

// Run runs a command outside the checkout and without a package index, and returns its output.
func Run(t *testing.T, words ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Dir = t.TempDir()
	cmd.Env = append(os.Environ(),
		"PIP_NO_INDEX=1", "PIP_FIND_LINKS="+buildWheels(), "PIP_NO_CACHE_DIR=1", "PYTHONDONTWRITEBYTECODE=1",
		"TUTTI_IFACE=lo", "XDG_CACHE_HOME="+cache, "GOCACHE="+goCache())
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

// Checkout returns a copy of the checkout that is a git repository of its own, or skips a test that cannot build it.
func Checkout(t *testing.T, root string) string {
	if testing.Short() {
		t.Skip("the library is built without the race detector")
	}
	for _, program := range []string{"make", "cc", "c++"} {
		need.Program(t, program)
	}
	return need.Snapshot(t, root)
}

// NewEnvironment returns the Python of a new virtual environment that also sees all packages of the Python base.
func NewEnvironment(t *testing.T, base string) (python string) {
	t.Helper()
	const siteOf = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
	const allSitesOf = "import site; print(*site.getsitepackages(), sep='\\n')"
	FetchBuildBackEnd(t, base)
	directory := t.TempDir()
	Run(t, base, "-m", "venv", "--without-pip", directory)
	python = directory + "/bin/python"
	err := os.WriteFile(Run(t, python, "-c", siteOf)+"/base.pth", []byte(Run(t, base, "-c", allSitesOf)), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	return python
}

// CheckDDP runs the DDP example without a compiler, which proves that the package came with a built adapter.
func CheckDDP(t *testing.T, python, checkout string) {
	t.Helper()
	got := Run(t, "env", "CXX=false", "XDG_CACHE_HOME="+t.TempDir(),
		filepath.Dir(python)+"/tutti", "run", "-n", "2", "--", python, checkout+"/examples/python/ddp.py")
	if !strings.Contains(got, "step 200") {
		t.Errorf("the example printed %s", got)
	}
}

// Main runs a binary's tests with a temporary cache.
func Main(m *testing.M) {
	var err error
	cache, err = os.MkdirTemp("", "tutti-cache")
	if err == nil {
		err = shareAdapters()
	}
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(cache)
	m.Run()
}

// shareAdapters has all test binaries keep their adapters in one directory, because each takes a minute to build.
// An adapter's name has a digest of its sources, so a stale one is never used.
func shareAdapters() error {
	userCache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	shared := filepath.Join(userCache, "tutti-test-adapters")
	return errors.Join(os.MkdirAll(shared, 0o755), os.Symlink(shared, filepath.Join(cache, "tutti")))
}

// CheckTrainer installs the package, and runs some files of python/tests/training by the names after "test_". They run
// side by side, because their jobs spend much of their time in waits for a rendezvous or a timeout.
func CheckTrainer(t *testing.T, root string, names ...string) {
	checkout := Checkout(t, root)
	python := NewEnvironment(t, need.Torch(t))
	Run(t, python, "-m", "pip", "install", checkout)
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests/training/test_"+name+".py")
		})
	}
}
