// Package python has no Go but tests, which install the Python package as its users would and run its own.
package python

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/need"
)

// run runs a command outside the checkout.
func run(t *testing.T, words ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "PIP_NO_INDEX=1", "PIP_NO_CACHE_DIR=1", "PYTHONDONTWRITEBYTECODE=1", "TUTTI_IFACE=lo")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(words, " "), err, output)
	}
	return string(output)
}

// prepare returns a Python that has PyTorch, and a copy of the checkout that is a repository of its own.
func prepare(t *testing.T) (python, checkout string) {
	if testing.Short() {
		t.Skip("the library is built without the race detector")
	}
	if python = os.Getenv("PYTHON_WITH_TORCH"); python == "" {
		need.Skip(t, "PYTHON_WITH_TORCH, a Python with PyTorch, NumPy, pytest and pip")
	}
	for _, program := range []string{"make", "cc"} {
		need.Program(t, program)
	}
	return python, need.Snapshot(t, "..")
}

func TestThePackageFromAWheel(t *testing.T) {
	python, checkout := prepare(t)
	wheels, environment := t.TempDir(), t.TempDir()
	run(t, python, "-m", "pip", "wheel", "--wheel-dir", wheels, checkout)
	run(t, python, "-m", "venv", "--system-site-packages", "--without-pip", environment)
	python = environment + "/bin/python"
	run(t, python, "-m", "pip", "install", "--find-links", wheels, "tutti")
	run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests")
}

func TestOtherWaysToInstallItNeedNoOtherPackage(t *testing.T) {
	python, checkout := prepare(t)
	const program = `import array, sys; sys.path.insert(0, sys.argv[1]); import tutti
with tutti.init_from_env() as comm: comm.do(tutti.all_reduce(x := array.array("i", [21]), x)); print(x[0])`
	for _, source := range []string{checkout, "git+file://" + checkout} {
		into := t.TempDir()
		run(t, python, "-m", "pip", "install", "--target", into, source)
		if got := run(t, into+"/tutti/lib/tutti", "run", "-n", "2", "--", python, "-S", "-c", program, into); strings.Count(got, "42") != 2 {
			t.Errorf("from %s, got %s", source, got)
		}
	}
}
