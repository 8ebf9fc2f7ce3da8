// Package training tests the Trainer. It is a package of its own because, together with the other Python tests, it
// would exceed the time limit that go test gives one package.
package training

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

// The parts run side by side, because their jobs spend much of their time in waits for a rendezvous or a timeout.
func TestTheTrainer(t *testing.T) {
	checkout := install.Checkout(t, "../..")
	python := install.NewEnvironment(t, need.Torch(t))
	install.Run(t, python, "-m", "pip", "install", checkout)
	for _, name := range []string{"recovery", "trainer", "checkpoints", "catching_up", "finetune", "plans"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			install.Run(t, python, "-m", "pytest", "-p", "no:cacheprovider", checkout+"/python/tests/training/test_"+name+".py")
		})
	}
}
