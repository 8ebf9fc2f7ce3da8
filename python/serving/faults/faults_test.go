// Package faults tests vLLM's servers when loads fail and servers die. It is a package of its own because,
// together with the other Python tests, it would exceed the time limit that go test gives one package.
package faults

import (
	"testing"

	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestFailuresAndRestarts(t *testing.T) {
	install.CheckServing(t, "../../..", "failures", "restarts", "example")
}
