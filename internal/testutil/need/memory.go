package need

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// Memory skips the test unless so many bytes are available, and a container's limit allows them.
func Memory(t testing.TB, bytes int) {
	t.Helper()
	info, _ := os.ReadFile("/proc/meminfo")
	_, line, _ := strings.Cut(string(info), "MemAvailable:")
	available, limit := 0, bytes
	_, _ = fmt.Sscan(line, &available)
	text, _ := os.ReadFile("/sys/fs/cgroup/memory.max")
	_, _ = fmt.Sscan(string(text), &limit) // "max" leaves it alone
	if min(available<<10, limit) < bytes {
		Skip(t, fmt.Sprint(bytes>>20, " MiB of free memory"))
	}
}
