package spawn

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti-ccl/tutti/internal/tcpstore"
)

// serveStore starts the store for PyTorch's rendezvous. The launcher serves it so that it outlives every rank.
func serveStore(out *output) (*tcpstore.Server, error) {
	warn := func(err error) { out.write(out.stderr, fmt.Appendf(nil, "tutti: the store for PyTorch: %v\n", err)) }
	return tcpstore.Listen(tcpstore.Config{Admit: isUserOfJob, Warn: warn})
}

// isUserOfJob reports whether a user may use the store, through which secrets pass. It admits those who can read
// the memory of the job's processes anyway: the launcher's user, root, and a user to whom a rank has changed.
func isUserOfJob(uid int) bool {
	return uid == os.Geteuid() || uid == 0 || hasDescendantOf(uid)
}

// hasDescendantOf reports whether this process has a descendant with that effective user ID.
func hasDescendantOf(uid int) bool {
	// This is not os.Getpid if /proc belongs to another PID namespace.
	self, err := os.Readlink("/proc/self")
	if err != nil {
		return false
	}
	children := make(map[string][]string)
	users := make(map[string]string)
	directories, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, directory := range directories {
		pid := filepath.Base(directory)
		parent, user := parentAndUser(directory)
		children[parent] = append(children[parent], pid)
		users[pid] = user
	}
	// Each process is listed under one parent, so only a cycle through this one could keep the walk from ending.
	for queue := slices.Clone(children[self]); len(queue) > 0 && queue[0] != self; queue = queue[1:] {
		if users[queue[0]] == strconv.Itoa(uid) {
			return true
		}
		queue = append(queue, children[queue[0]]...)
	}
	return false
}

// parentAndUser reads a process's directory in /proc. It returns empty strings if the process has ended.
func parentAndUser(directory string) (parent, effectiveUser string) {
	status, _ := os.ReadFile(directory + "/status")
	for line := range strings.Lines(string(status)) {
		switch fields := strings.Fields(line); {
		case len(fields) == 2 && fields[0] == "PPid:":
			parent = fields[1]
		case len(fields) > 2 && fields[0] == "Uid:":
			effectiveUser = fields[2]
		}
	}
	return parent, effectiveUser
}
