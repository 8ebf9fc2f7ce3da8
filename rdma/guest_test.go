package rdma_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
	"github.com/tutti-ccl/tutti/rdma"
)

// TestOnSoftRoCE boots a guest, and runs there the conformance suite, the tests that have the build tag guest, and the command.
func TestOnSoftRoCE(t *testing.T) {
	if testing.Short() {
		return
	}
	need.Program(t, "qemu-system-x86_64")
	cache, _ := os.UserCacheDir()
	if _, err := os.Stat(filepath.Join(cache, "tutti-guest", "vmlinuz")); err != nil || runtime.GOARCH != "amd64" {
		need.Skip(t, "amd64, and what rdma/guest.sh fetch gets")
	}
	run := []string{"run", strings.Join([]string{
		"set -e", "export TUTTI_RDMA_DEVICES=rxe0a,rxe1a", "tutti doctor -n 2", "tutti bench --transport rdma --sizes 8,1M --duration 50ms",
		"unset TUTTI_RDMA_DEVICES", "conformance", "guest -test.v -test.run InGuest",
		"transfer -test.v -test.short -test.skip 'ManyShortLived|Overtake|Unread|BadArguments'",
	}, "; ")}
	for name, build := range map[string][]string{
		"tutti": {"build", "../cmd/tutti"}, "conformance": {"test", "-c", "-tags=guest", "../internal/transport"},
		"guest": {"test", "-c", "-tags=guest", "."}, "transfer": {"test", "-c", "-tags=guest", "../transfer"},
	} {
		program := filepath.Join(t.TempDir(), name)
		cmd := exec.Command("go", append([]string{build[0], "-buildvcs=false", "-trimpath", "-o", program}, build[1:]...)...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		run = append(run, program)
	}
	output, err := exec.Command("./guest.sh", run...).CombinedOutput()
	t.Logf("%s", output)
	if err != nil || !strings.Contains(string(output), "rail 1 is rxe1a:1: RoCE") || !strings.Contains(string(output), "rank 1  no GPU  rxe1a:1") {
		t.Fatal("the guest failed:", err)
	}
}

func TestWithoutADeviceOnlyRDMAIsAnErrorThatSaysWhy(t *testing.T) {
	options := []tutti.Option{tutti.WithInterfaces("lo"), tutti.WithRDMADevices("no-such-device"), tutti.WithTransports("rdma")}
	_, why := rdma.Probe(options...)
	id, err := tutti.NewID(options...)
	if why == nil || err != nil {
		t.Fatal(why, err)
	}
	_, err = tutti.Init(t.Context(), id, 1, 0, options...)
	if !errors.Is(err, tutti.ErrInvalidUsage) || !strings.Contains(err.Error(), why.Error()) {
		t.Errorf("got %v, want %v", err, why)
	}
}
