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

	// A rank that fails by itself this often in a row, each time this soon, is not replaced again.
	maxStrikes = 3
	probation  = time.Minute
)

// supervisor is a running job.
type supervisor struct {
	Job
	group       *group
	out         *output
	name        string // TUTTI_JOB
	environment []string
	doors       []string // by rank, if the job is elastic
	exits       chan exit

	running  int
	strikes  []int
	stopping bool

	announcement *socket.Port // nil unless the last rank to exit succeeded
	toldOver     atomic.Bool  // a newcomer found no member, and heard the announcement
}

type exit struct {
	rank        int
	err         error
	lived       time.Duration
	replacement bool
}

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
	if _, err := unix.IoctlGetTermios(0, unix.TCGETS); rank == 0 && err != nil {
		cmd.Stdin = os.Stdin // but not a terminal, which would stop a reader in the background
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

func (s *supervisor) supervise(signals <-chan os.Signal) error {
	var result error
	var terminate, kill <-chan time.Time
	for s.running > 0 {
		select {
		case e := <-s.exits:
			s.running--
			switch {
			case e.replacement && s.toldOver.Load(): // it came too late, which says nothing of the job
			case s.Elastic && e.err == nil:
				result = nil
				s.announceEnd(e.rank)
			case s.Elastic:
				result = exitFailure(e)
				s.retractEnd()
				s.carryOn(e)
			case e.err != nil && result == nil:
				result, terminate = exitFailure(e), time.After(reportGrace)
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
		s.announcement, _ = ending.Announce(s.doors[rank], s.name, func() { s.toldOver.Store(true) })
	}
}

// retractEnd follows a failure, after which a group that has no member may have died and not finished.
func (s *supervisor) retractEnd() {
	if s.announcement != nil {
		s.announcement.Close()
		s.announcement = nil
	}
}

func (s *supervisor) forward(signal syscall.Signal) {
	switch s.group.signal(signal); signal {
	case syscall.SIGTSTP:
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	case syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT:
		s.stopping = true
	}
}

// carryOn reports the failure of one rank of an elastic job, and replaces it if that can help.
func (s *supervisor) carryOn(e exit) {
	if s.running == 0 || s.stopping {
		return
	}
	f := exitFailure(e)
	killed := f.Code == 128+int(syscall.SIGKILL) || f.Code == 128+int(syscall.SIGTERM)
	if s.strikes[e.rank]++; killed || e.lived > probation {
		s.strikes[e.rank] = 0
	}
	next := "the others go on"
	if s.Respawn && s.strikes[e.rank] < maxStrikes && !s.toldOver.Load() {
		next = "it is replaced"
		if err := s.start(e.rank, true); err != nil {
			next = "it cannot be replaced: " + err.Error()
		}
	}
	s.out.write(s.Stderr, fmt.Appendf(nil, "tutti: %v; %s\n", f, next))
}
