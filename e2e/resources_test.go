package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func TestAWaitingRankUsesUnderTwoPercentOfACore(t *testing.T) {
	const wait = 3 * time.Second
	jobs := make(map[string]job)
	for name, l := range map[string]layout{"shm": "aa", "tcp": "ab", "mixed": "aba"} {
		jobs[name] = l.spawn(t).init()
		jobs[name].do(order{Do: "sum", Count: 1})
	}
	for _, j := range jobs {
		j[1:].tell(order{Do: "sum", Count: 1})
	}
	time.Sleep(wait)
	for name, j := range jobs {
		j[:1].do(order{Do: "sum", Count: 1})
		for _, r := range j[1:].succeed() {
			if t.Logf("%s: %v", name, r.CPU); r.CPU > wait*2/100 && !need.Race {
				t.Errorf("%s: %v of processor time in a wait of %v", name, r.CPU, wait)
			}
		}
	}
}

func TestStagingStaysUnderEightMiBAtAnySize(t *testing.T) {
	for _, l := range []layout{"aaaaa", "abcde", "ababb"} {
		j := l.spawn(t)
		before := j.do(order{Do: "measure memory"})
		j.init()
		for _, blockBytes := range []int{1 << 10, 60 << 10, 1 << 20, 6 << 20} {
			j.do(order{Do: "exercise", Count: blockBytes / 8})
			most := 0
			for rank, r := range j.do(order{Do: "measure memory"}) {
				most = max(most, r.Bytes-before[rank].Bytes)
			}
			if t.Logf("%s, buffers of %d KiB: %d KiB", l, blockBytes*len(j)>>10, most>>10); most >= 8<<20 {
				t.Errorf("%s: a rank holds %d KiB", l, most>>10)
			}
		}
	}
}

func TestSharedMemoryNeedsNothingOfDevShm(t *testing.T) {
	need.Namespaces(t)
	for _, options := range []string{"size=4k", "ro"} {
		wrapper := []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs -o ` + options + ` none /dev/shm && exec "$0"`}
		var j job
		for range 3 {
			j = append(j, spawn(t, wrapper, "TUTTI_TRANSPORT=shm"))
		}
		j.init().do(order{Do: "exercise", Count: 100_000})
	}
}

// Ranks in PID namespaces of their own, as in the containers of a pod, cannot see each other's descriptors.
func TestShareableMemoryThatCannotBeMappedIsCopied(t *testing.T) {
	need.Namespaces(t)
	command := built(t, "tutti")
	for _, wrapper := range [][]string{nil, ownPIDs()} {
		bench := []string{command, "bench", "--shareable", "--sizes", "4K,1M", "--duration", "5ms"}
		output := start(t, slices.Concat([]string{"TUTTI_LOG=debug", command, "run", "-n", "2", "--"}, wrapper, bench)...).finish()
		if apart := wrapper != nil; strings.Contains(output, "cannot be mapped") != apart || strings.Contains(output, "zerocopy=true") == apart {
			t.Errorf("under %q:\n%s", wrapper, output)
		}
	}
}
