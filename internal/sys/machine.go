package sys

import (
	"bytes"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// BootID identifies the running kernel, and so the machine. It is empty if unknown.
var BootID = sync.OnceValue(func() string { return firstLine("/proc/sys/kernel/random/boot_id") })

// Namespace identifies this process's namespace of a kind, such as "net", on this machine.
func Namespace(kind string) string {
	name, _ := os.Readlink("/proc/self/ns/" + kind)
	return name
}

// Quota returns the tightest limit that cgroups put on this process, in
// thousandths of a core, and the identity of the group that it is shared by.
// The limit is 0 if there is none.
func Quota() (millicores int, group uint64) {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	return quotaUnder("/sys/fs/cgroup", string(membership))
}

func quotaUnder(root, membership string) (millicores int, group uint64) {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !strings.Contains(","+fields[1]+",", ",cpu,") {
			continue
		}
		for dir := path.Join("/", fields[2]); ; dir = path.Dir(dir) {
			full := path.Join(root, fields[1], dir)
			var stat unix.Stat_t
			if limit := quotaIn(full); limit > 0 && (millicores == 0 || limit < millicores) && unix.Stat(full, &stat) == nil {
				millicores, group = limit, stat.Ino
			}
			if dir == "/" {
				break
			}
		}
	}
	return millicores, group
}

func quotaIn(dir string) int {
	quota, period, isV2 := strings.Cut(firstLine(dir+"/cpu.max"), " ")
	if !isV2 {
		quota, period = firstLine(dir+"/cpu.cfs_quota_us"), firstLine(dir+"/cpu.cfs_period_us")
	}
	allowed, _ := strconv.Atoi(quota)
	every, _ := strconv.Atoi(period)
	if allowed <= 0 || every <= 0 {
		return 0
	}
	return max(1, allowed*1000/every)
}

func firstLine(name string) string {
	text, _ := os.ReadFile(name)
	line, _, _ := strings.Cut(string(text), "\n")
	return line
}

// SuitsSingleCopy reports whether processes here may read each other's memory, and gain by it. On Intel's mesh a line
// passes between cores so slowly that one copy by the kernel is up to three times as fast as two through shared memory. On AMD's it gains little or loses.
var SuitsSingleCopy = sync.OnceValue(func() bool {
	scope, err := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	if err == nil && !bytes.HasPrefix(scope, []byte("0")) && os.Geteuid() != 0 {
		return false
	}
	return isIntel()
})

func isIntel() bool
