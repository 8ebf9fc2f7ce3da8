// Package newest tests the back end with the newest PyTorch. It is a package of its own because, together with
// the other Python tests, it would exceed the time limit that go test gives one package.
package newest

import (
	"os"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestTheBackEndWithTheNewestPyTorch(t *testing.T) {
	checkout, base := install.Checkout(t, "../.."), os.Getenv("PYTHON_WITH_NEWEST_TORCH")
	if base == "" {
		need.Skip(t, "PYTHON_WITH_NEWEST_TORCH, a Python with the newest PyTorch, NumPy, pytest and pip")
	}
	python := install.NewEnvironment(t, base)
	install.Run(t, python, "-m", "pip", "install", checkout)
	command := []string{python, "-m", "pytest", "-p", "no:cacheprovider"}
	for _, name := range []string{"operations", "ordering", "callbacks", "waiting", "features", "parallelism", "pytorch_suite", "shareable"} {
		command = append(command, checkout+"/python/tests/test_"+name+".py")
	}
	install.Run(t, command...)
	install.Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests/training",
		"-k", "deaths_everywhere or pytorch_reads or first_collectives or makes_up and hsdp")
}
