// Package serving tests the answers of vLLM's servers through the connector. It is a package of its own because,
// together with the other Python tests, it would exceed the time limit that go test gives one package.
package serving

import (
	"testing"

	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestMain(m *testing.M) { install.Main(m) }

func TestAnswersThroughPrefillAndDecode(t *testing.T) { install.CheckServing(t, "../..", "answers") }
