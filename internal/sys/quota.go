package sys

import (
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Quota returns the tightest limit that cgroups put on this process, in
// thousandths of a core, and the identity of the group that it is shared by.
// The limit is 0 if there is none.
func Quota() (millicores int, group uint64) {
	membership, _ := os.ReadFile("/proc/self/cgroup")
	return quotaUnder("/sys/fs/cgroup", string(membership))
}

// quotaUnder is Quota for the cgroup file system at root, given the content of /proc/self/cgroup.
func quotaUnder(root, membership string) (millicores int, group uint64) {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || fields[1] != "" && !strings.Contains(","+fields[1]+",", ",cpu,") {
			continue
		}
		for dir := path.Join("/", fields[2]); ; dir = path.Dir(dir) {
			full := path.Join(root, fields[1], dir)
			limit := quotaIn(full)
			isTightest := limit > 0 && (millicores == 0 || limit < millicores)
			var stat unix.Stat_t
			if isTightest && unix.Stat(full, &stat) == nil {
				millicores, group = limit, stat.Ino
			}
			if dir == "/" {
				break
			}
		}
	}
	return millicores, group
}

// quotaIn returns the limit that one cgroup of either version sets, in thousandths of a core, or 0.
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
