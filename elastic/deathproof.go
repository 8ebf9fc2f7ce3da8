package elastic

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Only a member's own kernel can prove it dead. From another host, silence may be a pause, and a refused
// connection may be a firewall's. There are two proofs, since a container may share only one kind of namespace:
// the process is gone from /proc, or its liveness socket refuses a connection.

// thisProcess describes this process for its record, so that others on its host can tell when it has died.
func thisProcess() directory.Process {
	host, _ := os.Hostname() // only a label
	p := directory.Process{Host: host, Kernel: sys.BootID(), Network: sys.Namespace("net"), PID: os.Getpid()}
	self, _ := os.Readlink("/proc/self")
	if self == strconv.Itoa(p.PID) { // or /proc is another namespace's
		p.PIDs = sys.Namespace("pid") + sys.Namespace("time")
		p.Started, _ = startOf(p.PID)
	}
	return p
}

// startOf returns when a process started, or "" if that cannot be read, and whether it has exited since. The start
// time tells it from a later process with the same ID.
func startOf(pid int) (ticks string, exited bool) {
	const state, threads, started = 0, 17, 19 // among the fields of proc_pid_stat(5) that follow the name
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= started {
		return "", errors.Is(syscall.Kill(pid, 0), syscall.ESRCH)
	}
	return fields[started], fields[state] == "Z" && fields[threads] == "1"
}

// openLivenessSocket listens on a Unix socket, which no firewall can hide, and which closes when this process dies.
func openLivenessSocket(token uint64) (*socket.Port, error) {
	return socket.OpenAt("unix", livenessSocketName(token))
}

func livenessSocketName(token uint64) string { return fmt.Sprintf("@tutti-member-%x", token) }

// isProvedDead reports whether the observer's kernel says that the member which wrote a record is gone.
func isProvedDead(record directory.Record, observer directory.Process) bool {
	p := record.Process
	switch {
	case p.Kernel == "" || p.Kernel != observer.Kernel:
		return false
	case p.PIDs != "" && p.PIDs == observer.PIDs && p.Started != "" && p.PID > 0:
		started, exited := startOf(p.PID)
		return exited || started != "" && started != p.Started
	case p.Network != "" && p.Network == observer.Network:
		conn, err := net.Dial("unix", livenessSocketName(record.Token))
		if err == nil {
			_ = conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	}
	return false
}
