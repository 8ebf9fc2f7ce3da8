// Package python holds only Go tests. They install the Python package as its users would, and run its pytest suite.
package python

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

// checkDDP runs the DDP example without a compiler, which proves that the package came with a built adapter.
func checkDDP(t *testing.T, python, checkout string) {
	t.Helper()
	got := install.Run(t, "env", "CXX=false", "XDG_CACHE_HOME="+t.TempDir(),
		filepath.Dir(python)+"/tutti", "run", "-n", "2", "--", python, checkout+"/examples/python/ddp.py")
	if !strings.Contains(got, "step 200") {
		t.Errorf("the example printed %s", got)
	}
}

func TestThePackageFromAWheel(t *testing.T) {
	checkout, wheels := install.Checkout(t, ".."), t.TempDir()
	python := install.NewEnvironment(t, need.Torch(t))
	install.Run(t, python, "-m", "pip", "wheel", "--wheel-dir", wheels, checkout)
	install.Run(t, python, "-m", "pip", "install", "--find-links", wheels, "tutti")
	checkDDP(t, python, checkout)
	install.Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests")
}

func TestOtherWaysToInstallItNeedNoOtherPackage(t *testing.T) {
	checkout := install.Checkout(t, "..")
	for _, source := range []string{checkout, "git+file://" + checkout} {
		python := install.NewEnvironment(t, need.Torch(t))
		install.Run(t, python, "-m", "pip", "install", source)
		checkDDP(t, python, checkout)
	}
}

func TestArraysNeedNoPyTorch(t *testing.T) {
	const program = `import array, sys; sys.path.insert(0, sys.argv[1]); import tutti
with tutti.init_from_env() as comm: comm.do(tutti.all_reduce(x := array.array("i", [21]), x)); print(x[0])`
	checkout, base, bare, into := install.Checkout(t, ".."), need.Torch(t), t.TempDir(), t.TempDir()
	install.FetchBuildBackEnd(t, base)
	install.Run(t, base, "-m", "venv", "--without-pip", bare)
	python := bare + "/bin/python"
	install.Run(t, base, "-m", "pip", "--python", python, "install", "--target", into, checkout)
	got := install.Run(t, into+"/tutti/lib/tutti", "run", "-n", "2", "--", python, "-c", program, into)
	if strings.Count(got, "42") != 2 {
		t.Errorf("got %s", got)
	}
}
