package spawn

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// GuardCommand is the argument with which the launcher starts its own program
// again. That program must then call Guard.
const GuardCommand = "guard-process-group"

// forwarded are the signals that the launcher passes on to the ranks.
var forwarded = []os.Signal{
	syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
	syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGTSTP, syscall.SIGCONT,
}

// group is the process group of the ranks and of all that they start. Its leader
// is a guard, which kills the group when the launcher ends, in whatever way.
type group struct {
	guard *exec.Cmd
	stdin io.Closer // of the guard; the kernel closes it if the launcher dies
}

func newGroup() (*group, error) {
	guard := exec.Command("/proc/self/exe", GuardCommand)
	guard.Args[0] = os.Args[0]
	guard.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stdin, err := guard.StdinPipe()
	if err != nil {
		return nil, err
	}
	ready, err := guard.StdoutPipe()
	if err == nil {
		err = guard.Start()
	}
	if err == nil {
		_, err = ready.Read(make([]byte, 1))
	}
	if err != nil {
		return nil, fmt.Errorf("start the guard process: %w", err)
	}
	return &group{guard, stdin}, nil
}

func (g *group) id() int { return g.guard.Process.Pid }

// signal sends a signal to the whole group. It cannot reach an unrelated process, because the kernel does not reuse the
// group's ID until end has reaped the guard.
func (g *group) signal(s syscall.Signal) { _ = syscall.Kill(-g.id(), s) }

func (g *group) end() {
	g.signal(syscall.SIGKILL)
	_ = g.guard.Wait() // it was killed
	_ = g.stdin.Close()
}

// Guard waits for its standard input to end, and then kills the process group that it leads.
func Guard() {
	signal.Ignore(forwarded...)
	signal.Ignore(syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGPIPE)
	fmt.Println() // tells the launcher that the signals are ignored
	_, _ = io.Copy(io.Discard, os.Stdin)
	if syscall.Getpgrp() == os.Getpid() {
		_ = syscall.Kill(0, syscall.SIGKILL)
	}
}
