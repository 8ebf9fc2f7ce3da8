// Package launch starts the ranks of a job on this machine, and sees that none outlives it.
package launch

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/settings"
)

// After a rank fails, the others get time to say what they saw, and then time to clean up.
const (
	reportGrace    = time.Second
	terminateGrace = 3 * time.Second
)

// Job is what to run.
type Job struct {
	Ranks          int
	Command        []string
	Tagged         bool // begin each line of output with its rank
	Stdout, Stderr io.Writer
}

// Failure is the first rank that did not exit with 0.
type Failure struct {
	Rank int
	Code int // as a shell would give it
	Err  error
}

func (f *Failure) Error() string { return fmt.Sprintf("rank %d: %v", f.Rank, f.Err) }

type exit struct {
	rank int
	err  error
}

// Run runs the job to its end. If a rank fails it returns a *Failure.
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
	rendezvous, release, err := reservePort()
	if err != nil {
		return fmt.Errorf("reserve a port: %w", err)
	}
	defer release()
	out := &output{stdout: j.Stdout, stderr: j.Stderr}
	defer out.wait()
	group, err := newGroup()
	if err != nil {
		return err
	}
	defer group.end()

	environment := append(os.Environ(),
		settings.Size.Variable+"="+strconv.Itoa(j.Ranks), settings.Rendezvous.Variable+"="+rendezvous,
		settings.Secret.Variable+"="+rand.Text(), settings.Interfaces.Variable+"=lo", settings.Advertised.Variable+"=")
	exits := make(chan exit, j.Ranks)
	for rank := range j.Ranks {
		cmd, err := j.start(rank, environment, group, out)
		if err != nil {
			return startFailure(rank, err)
		}
		go func() { exits <- exit{rank, cmd.Wait()} }()
	}
	return j.supervise(group, exits, signals)
}

func (j Job) start(rank int, environment []string, group *group, out *output) (*exec.Cmd, error) {
	tag := ""
	if j.Tagged {
		tag = fmt.Sprintf("[%d] ", rank)
	}
	stdout, stderr, err := out.open(tag)
	if err != nil {
		return nil, err
	}
	defer stdout.Close()
	defer stderr.Close()
	cmd := exec.Command(j.Command[0], j.Command[1:]...)
	cmd.Env = append(slices.Clip(environment), settings.Rank.Variable+"="+strconv.Itoa(rank))
	cmd.Stdout, cmd.Stderr = stdout, stderr
	if _, err := unix.IoctlGetTermios(0, unix.TCGETS); rank == 0 && err != nil {
		cmd.Stdin = os.Stdin // but not a terminal, which would stop a reader in the background
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group.id(), Pdeathsig: syscall.SIGKILL}
	return cmd, cmd.Start()
}

func (j Job) supervise(group *group, exits <-chan exit, signals <-chan os.Signal) error {
	var first error
	var terminate, kill <-chan time.Time
	for running := j.Ranks; running > 0; {
		select {
		case e := <-exits:
			if running--; e.err != nil && first == nil {
				first, terminate = exitFailure(e), time.After(reportGrace)
			}
		case s := <-signals:
			if group.signal(s.(syscall.Signal)); s == syscall.SIGTSTP {
				_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			}
		case <-terminate:
			group.signal(syscall.SIGTERM)
			kill = time.After(terminateGrace)
		case <-kill:
			group.signal(syscall.SIGKILL)
		}
	}
	return first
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

// reservePort binds a loopback port without listening. Rank 0 can then listen
// there, and the kernel gives the number to no one else meanwhile.
func reservePort() (address string, release func(), err error) {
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
