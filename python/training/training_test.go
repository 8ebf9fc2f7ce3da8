// Package training tests the loops that people write with a Trainer. It is a package of its own because,
// together with the other Python tests, it would exceed the time limit that go test gives one package.
package training

import (
	"testing"

	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestOrdinaryLoops(t *testing.T) {
	install.CheckTrainer(t, "../..", "trainer", "checkpoints", "finetune", "gradients", "language_model")
}
