// Package recovery tests a Trainer whose ranks are killed. It is a package of its own because,
// together with the other Python tests, it would exceed the time limit that go test gives one package.
package recovery

import (
	"testing"

	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestRecovery(t *testing.T) {
	install.CheckTrainer(t, "../..", "recovery", "catching_up", "control_flow", "plans")
}
