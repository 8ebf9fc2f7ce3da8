package settings

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/surface"
)

func TestTheSurfaceIsAsRecorded(t *testing.T) {
	var lines []string
	for _, s := range Table {
		lines = append(lines, s.Variable+"="+s.Default+" "+s.Option)
	}
	surface.Check(t, "../../api/settings.txt", lines)
}
