package e2e

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// patience turns a hang into a failure.
const patience = time.Minute

const roleVariable = "TEST_IS_A_RANK"

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "":
		_ = flag.Set("test.parallel", "4") // most of these tests wait; the command line still wins
		need.DefaultSettings()
		m.Run()
		_ = os.RemoveAll(programs)
	case "elastic":
		stepForever()
	default:
		followOrders()
	}
}

// process is this test program, started as a rank.
type process struct {
	t       *testing.T
	cmd     *exec.Cmd
	orders  *json.Encoder
	reports chan report
	// mayWarn is part of the one warning that the process may print. Any other output fails the test.
	mayWarn string
}

// spawn starts a rank, through the wrapper command if there is one.
func spawn(t *testing.T, wrapper []string, environment ...string) *process {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	command := append(slices.Clip(wrapper), self)
	p := &process{t: t, cmd: exec.Command(command[0], command[1:]...), reports: make(chan report, 16)}
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_") })
	p.cmd.Env = slices.Concat(inherited, []string{roleVariable + "=1", "TUTTI_IFACE=lo", "GORACE=atexit_sleep_ms=0"}, environment)
	var stderr bytes.Buffer
	p.cmd.Stderr = &stderr
	stdin, err := p.cmd.StdinPipe()
	must(t, err)
	stdout, err := p.cmd.StdoutPipe()
	must(t, err)
	must(t, p.cmd.Start())
	p.orders = json.NewEncoder(stdin)
	go func() {
		defer close(p.reports)
		for reports := json.NewDecoder(stdout); ; {
			var r report
			if reports.Decode(&r) != nil {
				return
			}
			p.reports <- r
		}
	}()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
		for line := range strings.Lines(stderr.String()) {
			if p.mayWarn == "" || !strings.Contains(line, p.mayWarn) {
				t.Errorf("a rank printed:\n%s", &stderr)
				return
			}
		}
	})
	return p
}

func (p *process) tell(o order) { must(p.t, p.orders.Encode(o)) }

func (p *process) hear() report {
	p.t.Helper()
	select {
	case r, ok := <-p.reports:
		if ok {
			return r
		}
		p.t.Fatal("a rank exited")
	case <-time.After(patience + 5*time.Second):
		p.t.Fatal("a rank hangs")
	}
	return report{}
}

// signal returns the time just before it was sent.
func (p *process) signal(s syscall.Signal) time.Time {
	now := time.Now()
	signalChild(p.t, p.cmd, s)
	return now
}

// signalChild sends a signal, and after SIGSTOP waits until the child has stopped. The kernel hands that signal
// to one thread, and until that thread gets a core the others go on, for long enough to carry out an order.
func signalChild(t *testing.T, child *exec.Cmd, s syscall.Signal) {
	t.Helper()
	must(t, child.Process.Signal(s))
	if s == syscall.SIGSTOP {
		must(t, unix.Waitid(unix.P_PID, child.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil))
	}
}

// job is some ranks.
type job []*process

// A layout has a letter for each rank's host. Ranks of one host share memory, and the rest use TCP.
type layout string

var layouts = map[string]layout{"shm": "aaa", "tcp": "abc", "mixed": "aba"}

func (l layout) spawn(t *testing.T, environment ...string) (j job) {
	for _, host := range l {
		j = append(j, spawn(t, nil, append(slices.Clip(environment), "TUTTI_HOST_ID=host-"+string(host))...))
	}
	return j
}

// init forms a communicator, on an ID that the first rank makes.
func (j job) init() job {
	j[0].t.Helper()
	id := j[:1].do(order{Do: "make an ID"})[0].ID
	for rank, p := range j {
		p.tell(order{Do: "init", ID: id, Size: len(j), Rank: rank})
	}
	j.succeed()
	return j
}

func (j job) without(rank int) job { return slices.Delete(slices.Clone(j), rank, rank+1) }

func (j job) tell(o order) {
	for _, p := range j {
		p.tell(o)
	}
}

func (j job) succeed() (reports []report) {
	j[0].t.Helper()
	for _, p := range j {
		r := p.hear()
		reports = append(reports, r)
		if r.Err != "" {
			p.t.Fatal(r.Err)
		}
	}
	return reports
}

func (j job) do(o order) []report {
	j[0].t.Helper()
	j.tell(o)
	return j.succeed()
}

// blame checks that every rank's next report is a PeerError for the culprit, in time.
func (j job) blame(culprit int, words string, since time.Time, limit time.Duration) {
	t := j[0].t
	t.Helper()
	for _, p := range j {
		r := p.hear()
		if r.Culprit != culprit || !strings.Contains(r.Err, words) {
			t.Errorf("got %q, want %q of rank %d", r.Err, words, culprit)
		}
		if took := r.At.Sub(since); took > limit {
			t.Errorf("it took %v, and the limit is %v", took, limit)
		} else {
			t.Logf("after %v: %s", took, r.Err)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
