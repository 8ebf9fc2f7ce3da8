package python

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/internal/testutil/surface"
	"github.com/tutti-ccl/tutti/python/internal/install"
)

func TestTheSurfaceIsAsRecorded(t *testing.T) {
	python := cmp.Or(os.Getenv("PYTHON_WITH_TORCH"), "python3")
	need.Program(t, python)
	need.Watch(".")
	script, err := filepath.Abs("surface.py")
	if err != nil {
		t.Fatal(err)
	}
	surface.Check(t, "../api/python.txt", strings.Split(strings.TrimSpace(install.Run(t, python, script)), "\n"))
}
