package spawn

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/settings"
)

// Job describes a program, and how to run it as ranks.
type Job struct {
	Ranks          int
	Command        []string
	Tagged         bool // begin each line of output with its rank
	Elastic        bool // a failure leaves the other ranks running
	Respawn        bool // a rank of an elastic job that fails is replaced by a newcomer
	Stdout, Stderr io.Writer
}

// Failure reports a rank that could not be started, or did not exit with 0.
type Failure struct {
	Rank int
	Code int // the exit code, as a shell would give it
	Err  error
}

func (f *Failure) Error() string { return fmt.Sprintf("rank %d: %v", f.Rank, f.Err) }

// Run runs the job to its end. It returns a *Failure if a rank failed. In an elastic job only the last rank to end
// counts.
func (j Job) Run() error {
	// The kernel kills a child when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	signals := make(chan os.Signal, 16)
	for _, s := range forwarded {
		// Catching a hang-up that nohup ignores would undo that for the ranks.
		if s != syscall.SIGHUP || !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)
	ports := make([]string, 1) // the rendezvous, and then each rank's door if the job is elastic
	if j.Elastic {
		ports = make([]string, 1+j.Ranks)
	}
	for i := range ports {
		address, release, err := ReservePort()
		if err != nil {
			return fmt.Errorf("reserve a port: %w", err)
		}
		defer release()
		ports[i] = address
	}
	out := &output{stdout: j.Stdout, stderr: j.Stderr}
	defer out.wait()
	store, err := serveStore(out)
	if err != nil {
		return fmt.Errorf("start the store for PyTorch: %w", err)
	}
	defer store.Close()
	group, err := newGroup()
	if err != nil {
		return err
	}
	defer group.end()

	s := &supervisor{
		Job: j, group: group, out: out, doors: ports[1:],
		exits: make(chan exit, j.Ranks), quickFailures: make([]int, j.Ranks),
	}
	s.setEnvironment(ports[0], store.Port())
	defer s.retractEnd()
	for rank := range j.Ranks {
		if err := s.start(rank, false); err != nil {
			return startFailure(rank, err)
		}
	}
	return s.supervise(signals)
}

// setEnvironment makes the environment that all ranks share. It invents a secret and a name for a job that has none.
func (s *supervisor) setEnvironment(rendezvous string, storePort int) {
	s.environment = os.Environ()
	set := func(variable, value string) { s.environment = append(s.environment, variable+"="+value) }
	set(settings.Size.Variable, strconv.Itoa(s.Ranks))
	set(settings.Rendezvous.Variable, rendezvous)
	set(settings.Interfaces.Variable, "lo")
	set(settings.Advertised.Variable, "")
	set(settings.Join.Variable, strings.Join(s.doors, ","))
	set(settings.Door.Variable, "")
	if os.Getenv(settings.Secret.Variable)+os.Getenv(settings.SecretFile.Variable) == "" {
		set(settings.Secret.Variable, rand.Text())
	}
	s.name = strings.TrimSpace(os.Getenv(settings.Job.Variable))
	if s.name == "" {
		s.name = rand.Text()
		set(settings.Job.Variable, s.name)
	}
	s.environment = withTorchrunJob(s.environment, s.Ranks, s.name, storePort)
}

func exitFailure(e exit) *Failure {
	f := &Failure{Rank: e.rank, Code: 1, Err: e.err}
	if exited, ok := errors.AsType[*exec.ExitError](e.err); ok {
		if status := exited.Sys().(syscall.WaitStatus); status.Signaled() {
			f.Code = 128 + int(status.Signal())
		} else {
			f.Code = status.ExitStatus()
		}
	}
	return f
}

func startFailure(rank int, err error) *Failure {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
		return &Failure{Rank: rank, Code: 127, Err: err}
	}
	return &Failure{Rank: rank, Code: 126, Err: err}
}
