// Package spawn starts the ranks of a job on this machine, and sees that none outlives it.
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

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/settings"
)

// Job is what to run.
type Job struct {
	Ranks          int
	Command        []string
	Tagged         bool // begin each line of output with its rank
	Elastic        bool // a failure leaves the other ranks running
	Respawn        bool // and is replaced by a newcomer
	Stdout, Stderr io.Writer
}

// Failure is a rank that did not exit with 0.
type Failure struct {
	Rank int
	Code int // as a shell would give it
	Err  error
}

func (f *Failure) Error() string { return fmt.Sprintf("rank %d: %v", f.Rank, f.Err) }

// Run runs the job to its end. It returns a *Failure if a rank failed; in an elastic job, if the last to end did.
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
	ports := make([]string, 1)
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

	s := &supervisor{Job: j, group: group, out: out, doors: ports[1:], exits: make(chan exit, j.Ranks), strikes: make([]int, j.Ranks)}
	s.environment = append(os.Environ(),
		settings.Size.Variable+"="+strconv.Itoa(j.Ranks), settings.Rendezvous.Variable+"="+ports[0],
		settings.Interfaces.Variable+"=lo", settings.Advertised.Variable+"=",
		settings.Join.Variable+"="+strings.Join(s.doors, ","), settings.Door.Variable+"=")
	if os.Getenv(settings.Secret.Variable)+os.Getenv(settings.SecretFile.Variable) == "" {
		s.environment = append(s.environment, settings.Secret.Variable+"="+rand.Text())
	}
	s.name = strings.TrimSpace(os.Getenv(settings.Job.Variable))
	if s.name == "" {
		s.name = rand.Text()
		s.environment = append(s.environment, settings.Job.Variable+"="+s.name)
	}
	s.environment = withTorchrunJob(s.environment, j.Ranks, s.name, store.Port())
	defer s.retractEnd()
	for rank := range j.Ranks {
		if err := s.start(rank, false); err != nil {
			return startFailure(rank, err)
		}
	}
	return s.supervise(signals)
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

// ReservePort binds a loopback port without listening. Rank 0 can then listen
// there, and the kernel gives the number to no one else meanwhile.
func ReservePort() (address string, release func(), err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", nil, err
	}
	release = func() { _ = unix.Close(fd) }
	var bound unix.Sockaddr
	if err = unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err == nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	}
	if err == nil {
		bound, err = unix.Getsockname(fd)
	}
	if err != nil {
		release()
		return "", nil, err
	}
	return "127.0.0.1:" + strconv.Itoa(bound.(*unix.SockaddrInet4).Port), release, nil
}
