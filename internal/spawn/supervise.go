package spawn

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/ending"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
)

const (
	// After a rank fails, the others get time to say what they saw, and then time to clean up.
	reportGrace    = time.Second
	terminateGrace = 3 * time.Second

	// A quick failure is one in which a rank fails by itself within this time of its start. After several in a row
	// the rank is not replaced again, since its program is likely at fault.
	maxQuickFailures = 3
	quickFailure     = time.Minute
)

// supervisor is the state of a running job. It belongs to the goroutine that called Job.Run.
type supervisor struct {
	Job
	group       *group
	out         *output
	name        string // TUTTI_JOB
	environment []string
	doors       []string // by rank, if the job is elastic
	exits       chan exit

	running       int
	quickFailures []int // in a row, by rank
	stopping      bool  // a signal to end has been passed on, so no rank is replaced

	announcement *socket.Port // nil unless the last rank to exit succeeded
	endWasHeard  atomic.Bool  // set by the announcement's goroutine: a newcomer found no member, and heard it
}

// exit reports that a rank's process has ended.
type exit struct {
	rank        int
	err         error
	lived       time.Duration
	replacement bool
}

// start starts the process of a rank, or a newcomer that replaces it.
func (s *supervisor) start(rank int, replacement bool) error {
	tag := ""
	if s.Tagged {
		tag = fmt.Sprintf("[%d] ", rank)
	}
	stdout, stderr, err := s.out.open(tag)
	if err != nil {
		return err
	}
	defer stdout.Close()
	defer stderr.Close()
	cmd := exec.Command(s.Command[0], s.Command[1:]...)
	cmd.Env = append(slices.Clip(s.environment), settings.Rank.Variable+"="+strconv.Itoa(rank))
	if replacement {
		cmd.Env = append(cmd.Env, settings.Rank.Variable+"=")
	}
	if s.Elastic {
		cmd.Env = append(cmd.Env, settings.Door.Variable+"="+s.doors[rank])
	}
	cmd.Env = withTorchrunRank(cmd.Env, rank, replacement)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	if rank == 0 && !stdinIsTerminal() { // a terminal would stop a reader that is not in its foreground group
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: s.group.id(), Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	s.running++
	began := time.Now()
	go func() { s.exits <- exit{rank, cmd.Wait(), time.Since(began), replacement} }()
	return nil
}

func stdinIsTerminal() bool {
	_, err := unix.IoctlGetTermios(0, unix.TCGETS)
	return err == nil
}

// supervise handles exits and signals until no rank runs, and returns the job's result.
func (s *supervisor) supervise(signals <-chan os.Signal) error {
	var result error
	var terminate, kill <-chan time.Time
	for s.running > 0 {
		select {
		case e := <-s.exits:
			s.running--
			switch {
			case s.endWasHeard.Load() && (e.replacement || e.err != nil): // it came or woke too late, which says nothing of the job
			case s.Elastic && e.err == nil:
				result = nil
				s.announceEnd(e.rank)
			case s.Elastic:
				result = exitFailure(e)
				s.retractEnd()
				s.handleFailure(e)
			case e.err != nil && result == nil:
				result = exitFailure(e)
				terminate = time.After(reportGrace)
			}
		case signal := <-signals:
			s.forward(signal.(syscall.Signal))
		case <-terminate:
			s.group.signal(syscall.SIGTERM)
			kill = time.After(terminateGrace)
		case <-kill:
			s.group.signal(syscall.SIGKILL)
		}
	}
	return result
}

// announceEnd takes over the door of a rank that has succeeded. A newcomer that finds no member learns there that the job is over.
func (s *supervisor) announceEnd(rank int) {
	if s.announcement == nil {
		// If a child of the rank's still holds its door, the next rank's will do.
		s.announcement, _ = ending.Announce(s.doors[rank], s.name, func() { s.endWasHeard.Store(true) })
	}
}

// retractEnd stops announcing that the job is over. After a failure, a group that has no member may have died and not
// finished.
func (s *supervisor) retractEnd() {
	if s.announcement != nil {
		s.announcement.Close()
		s.announcement = nil
	}
}

func (s *supervisor) forward(signal syscall.Signal) {
	s.group.signal(signal)
	switch signal {
	case syscall.SIGTSTP:
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	case syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT:
		s.stopping = true
	}
}

// handleFailure reports the failure of one rank of an elastic job, and replaces it if that can help.
func (s *supervisor) handleFailure(e exit) {
	if s.running == 0 || s.stopping {
		return
	}
	f := exitFailure(e)
	killed := f.Code == 128+int(syscall.SIGKILL) || f.Code == 128+int(syscall.SIGTERM)
	s.quickFailures[e.rank]++
	if killed || e.lived > quickFailure {
		s.quickFailures[e.rank] = 0
	}
	next := "the others go on"
	if s.Respawn && s.quickFailures[e.rank] < maxQuickFailures && !s.endWasHeard.Load() {
		next = "it is replaced"
		if err := s.start(e.rank, true); err != nil {
			next = "it cannot be replaced: " + err.Error()
		}
	}
	s.out.write(s.Stderr, fmt.Appendf(nil, "tutti: %v; %s\n", f, next))
}
