// Package python has no Go but tests, which install the Python package as its users would and run its own.
package python

import (
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/tutti-ccl/tutti/internal/need"
)

// cache is where the adapters for PyTorch are built.
var cache string

// run runs a command outside the checkout.
func run(t *testing.T, words ...string) string {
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

// prepare returns a copy of the checkout that is a repository of its own.
func prepare(t *testing.T) (checkout string) {
	if testing.Short() {
		t.Skip("the library is built without the race detector")
	}
	for _, program := range []string{"make", "cc", "c++"} {
		need.Program(t, program)
	}
	return need.Snapshot(t, "..")
}

// newEnvironment returns the Python of a new virtual environment that also sees all of another's packages.
func newEnvironment(t *testing.T, base string) (python string) {
	t.Helper()
	const siteOf = "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
	directory := t.TempDir()
	run(t, base, "-m", "venv", "--without-pip", directory)
	python = directory + "/bin/python"
	err := os.WriteFile(run(t, python, "-c", siteOf)+"/base.pth", []byte(run(t, base, "-c", siteOf)), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	return python
}

// checkDDP runs the example with no compiler, and so with the adapter that came with the package.
func checkDDP(t *testing.T, python, checkout string) {
	t.Helper()
	got := run(t, "env", "CXX=false", "XDG_CACHE_HOME="+t.TempDir(),
		filepath.Dir(python)+"/tutti", "run", "-n", "2", "--", python, checkout+"/examples/python/ddp.py")
	if !strings.Contains(got, "step 200") {
		t.Errorf("the example printed %s", got)
	}
}

// Each adapter takes a while to build, so the tests share a cache. It is not the user's.
func TestMain(m *testing.M) {
	var err error
	if cache, err = os.MkdirTemp("", "tutti-adapters"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(cache)
	m.Run()
}

func TestThePackageFromAWheel(t *testing.T) {
	checkout, wheels := prepare(t), t.TempDir()
	python := newEnvironment(t, need.Torch(t))
	run(t, python, "-m", "pip", "wheel", "--wheel-dir", wheels, checkout)
	run(t, python, "-m", "pip", "install", "--find-links", wheels, "tutti")
	checkDDP(t, python, checkout)
	run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests")
}

func TestOtherWaysToInstallItNeedNoOtherPackage(t *testing.T) {
	checkout := prepare(t)
	for _, source := range []string{checkout, "git+file://" + checkout} {
		python := newEnvironment(t, need.Torch(t))
		run(t, python, "-m", "pip", "install", source)
		checkDDP(t, python, checkout)
	}
}

func TestArraysNeedNoPyTorch(t *testing.T) {
	const program = `import array, sys; sys.path.insert(0, sys.argv[1]); import tutti
with tutti.init_from_env() as comm: comm.do(tutti.all_reduce(x := array.array("i", [21]), x)); print(x[0])`
	checkout, base, bare, into := prepare(t), need.Torch(t), t.TempDir(), t.TempDir()
	run(t, base, "-m", "venv", "--without-pip", bare)
	python := bare + "/bin/python"
	run(t, base, "-m", "pip", "--python", python, "install", "--target", into, checkout)
	got := run(t, into+"/tutti/lib/tutti", "run", "-n", "2", "--", python, "-c", program, into)
	if strings.Count(got, "42") != 2 {
		t.Errorf("got %s", got)
	}
}

func TestTheBackEndWithTheNewestPyTorch(t *testing.T) {
	checkout, base := prepare(t), os.Getenv("PYTHON_WITH_NEWEST_TORCH")
	if base == "" {
		need.Skip(t, "PYTHON_WITH_NEWEST_TORCH, a Python with the newest PyTorch, NumPy, pytest and pip")
	}
	python := newEnvironment(t, base)
	run(t, python, "-m", "pip", "install", checkout)
	command := []string{python, "-m", "pytest", "-p", "no:cacheprovider"}
	for _, name := range []string{"operations", "ordering", "waiting", "features", "parallelism", "pytorch_suite"} {
		command = append(command, checkout+"/python/tests/test_"+name+".py")
	}
	run(t, command...)
}
