package tcpstore

import (
	"context"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestPyTorchsClientGetsTheAnswersOfItsOwnServer(t *testing.T) {
	python := need.Torch(t)
	need.Watch("testdata")
	ctx, cancel := context.WithTimeout(t.Context(), 3*hangLimit)
	defer cancel()
	output, err := exec.CommandContext(ctx, python, "testdata/compare.py", strconv.Itoa(start(t).Port())).CombinedOutput()
	if err != nil || !strings.Contains(string(output), "answers are the same") {
		t.Errorf("%v\n%s", err, output)
	}
}
