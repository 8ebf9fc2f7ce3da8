// Package fromsource tests the installation of the Python package from its source. It is a package of its own
// because, together with the pytest suite, it would come close to the time limit that go test gives one package.
package fromsource

import (
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestACheckoutAndAGitURLNeedNoOtherPackage(t *testing.T) {
	checkout := install.Checkout(t, "../..")
	for _, source := range []string{checkout, "git+file://" + checkout} {
		python := install.NewEnvironment(t, need.Torch(t))
		install.Run(t, python, "-m", "pip", "install", source)
		install.CheckDDP(t, python, checkout)
	}
}

func TestArraysNeedNoPyTorch(t *testing.T) {
	const program = `import array, sys; sys.path.insert(0, sys.argv[1]); import tutti
with tutti.init_from_env() as comm: comm.do(tutti.all_reduce(x := array.array("i", [21]), x)); print(x[0])`
	checkout, base, bare, into := install.Checkout(t, "../.."), need.Torch(t), t.TempDir(), t.TempDir()
	install.FetchBuildBackEnd(t, base)
	install.Run(t, base, "-m", "venv", "--without-pip", bare)
	python := bare + "/bin/python"
	install.Run(t, base, "-m", "pip", "--python", python, "install", "--target", into, checkout)
	got := install.Run(t, into+"/tutti/lib/tutti", "run", "-n", "2", "--", python, "-c", program, into)
	if strings.Count(got, "42") != 2 {
		t.Errorf("got %s", got)
	}
}
