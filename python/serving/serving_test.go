// Package serving tests the connector in vLLM's servers. It is a package of its own because, together with
// the other Python tests, it would exceed the time limit that go test gives one package.
package serving

import (
	"os"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestTheConnectorInVLLM(t *testing.T) {
	checkout, base := install.Checkout(t, "../.."), os.Getenv("PYTHON_WITH_VLLM")
	if base == "" {
		need.Skip(t, "PYTHON_WITH_VLLM, a Python that python/tests/serving/install.sh has made")
	}
	python := install.NewEnvironment(t, base)
	install.Run(t, python, "-m", "pip", "install", checkout)
	install.Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests/serving")
}
