// Package python holds only Go tests. They install the Python package as its users would, and run its pytest suite.
package python

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestThePackageFromAWheel(t *testing.T) {
	checkout, wheels := install.Checkout(t, ".."), t.TempDir()
	python := install.NewEnvironment(t, need.Torch(t))
	install.Run(t, python, "-m", "pip", "wheel", "--wheel-dir", wheels, checkout)
	install.Run(t, python, "-m", "pip", "install", "--find-links", wheels, "tutti")
	install.CheckDDP(t, python, checkout)
	tests := checkout + "/python/tests"
	install.Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", tests, "--ignore", tests+"/training", "--ignore", tests+"/serving")
}
