package e2e

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// programs is where the command, the example "anywhere" and the test program "census" are, once built has returned.
var programs string

var buildPrograms = sync.OnceValues(func() (_ []byte, err error) {
	if programs, err = os.MkdirTemp("", "tutti"); err != nil {
		return nil, err
	}
	return exec.Command("go", "build", "-buildvcs=false", "-o", programs, "../cmd/tutti", "../examples/anywhere", "../examples/elastic", "./testdata/census").CombinedOutput()
})

func built(t *testing.T, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("its programs are built without the race detector")
	}
	if output, err := buildPrograms(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return filepath.Join(programs, name)
}

// program is one that is running, with its output so far.
type program struct {
	t      *testing.T
	cmd    *exec.Cmd
	ended  func() error
	mu     sync.Mutex
	output bytes.Buffer
}

func (p *program) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

func (p *program) String() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// start runs a command in a directory of its own. Words with an = before the command are its environment.
func start(t *testing.T, words ...string) *program {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 5*patience)
	p := &program{t: t, cmd: exec.CommandContext(ctx, "env", slices.Concat([]string{"TUTTI_IFACE=lo"}, words)...)}
	p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr, p.cmd.WaitDelay, p.ended = t.TempDir(), p, p, time.Second, sync.OnceValue(p.cmd.Wait)
	must(t, p.cmd.Start())
	t.Cleanup(func() {
		cancel()
		_ = p.ended()
	})
	return p
}

func (h host) start(words ...string) *program {
	h.t.Helper()
	return start(h.t, slices.Concat(h.enter(), []string{"env", "TUTTI_IFACE="}, words)...)
}

func (p *program) finish() string {
	p.t.Helper()
	if err := p.ended(); err != nil {
		p.t.Fatalf("%q: %v\n%s", p.cmd.Args, err, p)
	}
	return p.String()
}

func (p *program) kill() {
	must(p.t, p.cmd.Process.Kill())
	_ = p.ended()
}

// says waits until the output has some words that many times.
func (p *program) says(words string, times int) *program {
	p.t.Helper()
	eventually(p.t, func() bool { return strings.Count(p.String(), words) >= times }, "got no", words, "in", p)
	return p
}

func eventually(t *testing.T, holds func() bool, otherwise ...any) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal(otherwise...)
		}
	}
}
