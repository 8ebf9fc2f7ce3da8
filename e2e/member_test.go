package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// This file steers the program in testdata/member, which leaves an elastic group only by Close.

var buildMember = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("go", "build", "-buildvcs=false", "-o", programs, "./testdata/member").CombinedOutput()
})

func memberProgram(t *testing.T) string {
	t.Helper()
	path := filepath.Join(filepath.Dir(built(t, "tutti")), "member")
	if output, err := buildMember(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return path
}

// memberWords returns the words that start a member. Those given are variables, or flags if they begin with a dash.
func memberWords(t *testing.T, words ...string) []string {
	t.Helper()
	isFlag := func(word string) bool { return strings.HasPrefix(word, "-") }
	variables := slices.DeleteFunc(slices.Clone(words), isFlag)
	flags := slices.DeleteFunc(slices.Clone(words), func(word string) bool { return !isFlag(word) })
	return slices.Concat(variables, []string{memberProgram(t)}, flags)
}

func startMember(t *testing.T, words ...string) *program {
	t.Helper()
	return start(t, memberWords(t, words...)...)
}

func (h host) startMember(words ...string) *program {
	h.t.Helper()
	return h.start(memberWords(h.t, words...)...)
}

func signalAll(s syscall.Signal, members ...*program) {
	for _, p := range members {
		signalChild(p.t, p.cmd, s)
	}
}

func doorOf(p *program) string {
	p.t.Helper()
	return regexp.MustCompile(`door (\S+)\n`).FindStringSubmatch(p.says("door ", 1).String())[1]
}

// appliedBy returns the numbers of the steps that a member has applied so far.
func appliedBy(p *program) (steps []int) {
	for _, found := range regexp.MustCompile(`applied (\d+)\n`).FindAllStringSubmatch(p.String(), -1) {
		step, _ := strconv.Atoi(found[1])
		steps = append(steps, step)
	}
	return steps
}

// takesSteps waits until a member has applied so many more.
func takesSteps(p *program, count int) *program {
	p.t.Helper()
	return p.says("applied ", len(appliedBy(p))+count)
}

// joinRequestsAt counts the connections to a member's door.
func joinRequestsAt(p *program) (count int) {
	p.t.Helper()
	established := regexp.MustCompile(fmt.Sprintf(`\d+: \w+:%04X \w+:\w+ 01 `, netip.MustParseAddrPort(doorOf(p)).Port()))
	for _, family := range []string{"tcp", "tcp6"} {
		table, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", p.cmd.Process.Pid, family))
		count += len(established.FindAll(table, -1))
	}
	return count
}

func hasJoinRequests(p *program, count int) {
	p.t.Helper()
	eventually(p.t, func() bool { return joinRequestsAt(p) >= count }, "too few newcomers ask to join at ", p)
}

// neverFounded fails if a newcomer has started from its own state.
func neverFounded(p *program) {
	p.t.Helper()
	if strings.Contains(p.String(), "members at step 0\n") {
		p.t.Fatalf("the newcomer founded a group:\n%.500s", p)
	}
}

// exits waits until a program has ended, and returns whether it succeeded.
func exits(p *program) bool {
	p.t.Helper()
	ended := make(chan error, 1)
	go func() { ended <- p.ended() }()
	select {
	case err := <-ended:
		return err == nil
	case <-time.After(patience):
		p.t.Fatalf("it goes on:\n%.1000s", p)
		return false
	}
}

func failsWith(p *program, words string) {
	p.t.Helper()
	if exits(p) || !strings.Contains(p.String(), words) {
		p.t.Fatalf("want a failure with %q, got:\n%.1000s", words, p)
	}
}
