package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

const hangLimit = time.Minute

// built is the command, built as a user would build it.
var built string

func TestMain(m *testing.M) {
	need.DefaultSettings()
	if err := buildAndRun(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func buildAndRun(m *testing.M) error {
	dir, err := os.MkdirTemp("", "tutti-test")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	built = filepath.Join(dir, "tutti")
	if output, err := exec.Command("go", "build", "-buildvcs=false", "-o", built, ".").CombinedOutput(); err != nil {
		return fmt.Errorf("build: %w\n%s", err, output)
	}
	m.Run()
	return nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// command returns a command that is killed if it hangs or outlives the test.
func command(t *testing.T, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), hangLimit)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.WaitDelay = hangLimit
	return cmd
}

// invoke runs the built, which must exit with code.
func invoke(t *testing.T, code int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	cmd := command(t, built, args...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != code {
		t.Fatalf("%q: got %v, want exit code %d\n%s%s", args, err, code, &out, &errs)
	}
	return out.String(), errs.String()
}

func TestBadArgumentsGetOneClearLine(t *testing.T) {
	for args, want := range map[string]string{
		"dance":                      `unknown command "dance"`,
		"run -n 2":                   "run needs a command",
		"run -- true":                "give -n a number of ranks",
		"run -n -1 -- true":          "give -n a number of ranks",
		"run -n many -- true":        `invalid argument "many"`,
		"run -n 2 --respawn -- true": "--respawn needs --elastic",
		"bench -n 0":                 "give -n a number of ranks",
		"bench allredeuce":           `unknown collective "allredeuce": want one of allgather, allreduce`,
		"bench reduce gather":        "at most 1 arg",
		"bench --type complex":       `unknown type "complex": want one of bfloat16`,
		"bench --sizes 8,1X":         `--sizes has "1X": want a number of bytes`,
		"bench --sizes 1000000G":     "do not fit in this machine's memory",
		"bench --sizes=":             "--sizes needs a size",
		"bench --duration 0":         "--duration must be positive",
		"bench --transport udp":      `--transport is "udp"`,
		"bench --device tpu":         `--device is "tpu"`,
		"bench transfer --blocks 0":  "--blocks from 1 to",
		"bench --fast":               "unknown flag: --fast",
	} {
		stdout, stderr := invoke(t, 1, strings.Fields(args)...)
		if stdout != "" || !strings.HasPrefix(stderr, "tutti: ") || !strings.Contains(stderr, want) || strings.Count(stderr, "\n") != 1 {
			t.Errorf("%s printed %q and %q, want one line with %q", args, stdout, stderr, want)
		}
	}
}
