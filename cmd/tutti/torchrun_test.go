package main

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

func unsetenv(t *testing.T, names ...string) {
	for _, name := range names {
		t.Setenv(name, "") // which restores it afterwards
		check(t, os.Unsetenv(name))
	}
}

func TestRanksGetTorchrunsVariablesWhateverAnOuterLauncherHasSet(t *testing.T) {
	const want = `RANK=# LOCAL_RANK=# ROLE_RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 ROLE_WORLD_SIZE=2 GROUP_RANK=0 GROUP_WORLD_SIZE=1
		ROLE_NAME=default MASTER_ADDR=127.0.0.1 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=job
		TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0`
	for _, entry := range strings.Fields(want + " MASTER_PORT TORCHELASTIC_ERROR_FILE") {
		name, _, _ := strings.Cut(entry, "=")
		t.Setenv(name, "outer")
	}
	t.Setenv("TUTTI_JOB", "job")
	stdout, _ := invoke(t, 0, script(t, 2, "env")...)
	for _, rank := range []string{"0", "1"} {
		for _, entry := range strings.Fields(strings.ReplaceAll(want, "#", rank)) {
			if !strings.Contains(stdout, "["+rank+"] "+entry+"\n") {
				t.Errorf("rank %s lacks %s", rank, entry)
			}
		}
	}
	if inherited := regexp.MustCompile(`\w+=outer\n`).FindString(stdout); inherited != "" {
		t.Errorf("a rank has %s", inherited)
	}
}

func TestTorchrunsDefaultsYieldToTheCallers(t *testing.T) {
	expect := func(ranks int, want string) {
		t.Helper()
		stdout, _ := invoke(t, 0, script(t, ranks, "echo ${OMP_NUM_THREADS-unset},$PYTHONUNBUFFERED,$TORCH_NCCL_ASYNC_ERROR_HANDLING")...)
		if strings.Count(stdout, "] "+want+"\n") != ranks {
			t.Errorf("%d ranks got %q, want %s", ranks, stdout, want)
		}
	}
	unsetenv(t, "OMP_NUM_THREADS", "PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
	expect(1, "unset,1,1")
	expect(2, "1,1,1")
	t.Setenv("OMP_NUM_THREADS", "4")
	t.Setenv("PYTHONUNBUFFERED", "")
	t.Setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
	expect(2, "4,,0")
}

func TestAReplacementHasALocalRankAndNoRank(t *testing.T) {
	t.Setenv("RANK", "7")
	// Rank 0 lasts until the replacement of rank 1 opens a pipe. The benchmark starts its own ranks only if no launcher has given it one.
	const ranks = `case $TUTTI_RANK in
		0) cat "$1" ;;
		1) exit 3 ;;
		*) echo "${RANK-none} ${ROLE_RANK-none} $LOCAL_RANK"; "$0" bench -n 3 --sizes 8 --duration 1ms 2>&1; : > "$1" ;;
		esac`
	need.Program(t, "mkfifo")
	pipe := t.TempDir() + "/pipe"
	check(t, command(t, "mkfifo", pipe).Run())
	stdout, _ := invoke(t, 0, "run", "-n", "2", "--elastic", "--respawn", "sh", "-c", ranks, built, pipe)
	if !strings.HasPrefix(stdout, "[1] none none 1\n") || !strings.Contains(stdout, "allreduce, 3 ranks") {
		t.Errorf("got %q", stdout)
	}
}

func TestTheStoreAdmitsAnotherUserOnlyIfARankRunsAsThatUser(t *testing.T) {
	need.Program(t, "setpriv")
	need.Program(t, "bash")
	if os.Geteuid() != 0 {
		need.Skip(t, "root, to change user")
	}
	// This opens a connection as PyTorch's client does, sends a ping with the number "pong", and prints the reply.
	const ping = `exec 3<>/dev/tcp/127.0.0.1/$MASTER_PORT; printf '\x00\xce\xf7\x85\x3c\x0dpong' >&3; head -c 4 <&3`
	asOther := []string{"setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", "bash", "-c", ping}
	if stdout, stderr := invoke(t, 0, append([]string{"run", "-n", "1"}, asOther...)...); stdout != "[0] pong\n" {
		t.Errorf("a rank that changed its user got %q and %q", stdout, stderr)
	}

	job := command(t, built, script(t, 1, "echo $MASTER_PORT; cat")...)
	var warnings strings.Builder
	job.Stderr = &warnings
	stdin, err := job.StdinPipe()
	check(t, err)
	lines, _ := start(t, job, 1)
	stranger := command(t, asOther[0], asOther[1:]...)
	stranger.Env = append(os.Environ(), "MASTER_PORT="+strings.TrimPrefix(lines[0], "[0] "))
	reply, _ := stranger.Output() // it may or may not fail, by when its connection is closed
	check(t, stdin.Close())
	check(t, job.Wait())
	if len(reply) > 0 || !strings.Contains(warnings.String(), "refused a connection of user 54321") {
		t.Errorf("a stranger got %q, and the launcher said %q", reply, &warnings)
	}
}

func torch(t *testing.T) string {
	if testing.Short() {
		t.Skip("the command is built without the race detector")
	}
	python := need.Torch(t)
	t.Setenv("GLOO_SOCKET_IFNAME", "lo")
	return python
}

func TestAStockScriptTrainsInOneProcessGroupAfterAnother(t *testing.T) {
	python := torch(t)
	need.Watch("testdata")
	stdout, stderr := invoke(t, 0, "run", "-n", "2", "--", python, "testdata/ddp.py")
	want := []string{"[1] goodbye\n"}
	for i := range 6 {
		want = append(want, fmt.Sprintf("[%d] attempt %d on 2 ranks learned 8.0\n", i/3, i%3))
	}
	for _, line := range want {
		if !slices.Contains(sortedLines(stdout), line) {
			t.Fatalf("got %s%s, which lacks %q", stdout, stderr, line)
		}
	}
}

func TestTorchrunAndTuttiRunWorkInsideEachOther(t *testing.T) {
	python := torch(t)
	torchrun := []string{python, "-m", "torch.distributed.run", "--no-python", "--standalone", "--local-addr=127.0.0.1"}
	program := []string{python, "-c", `import os, torch.distributed as d
d.init_process_group("gloo")
os.write(1, f"rank {d.get_rank()} of {d.get_world_size()}\n".encode())
d.destroy_process_group()`}
	for name, line := range map[string][]string{
		"inside":  slices.Concat([]string{built, "run", "-n", "1"}, torchrun, []string{"--nproc-per-node=2"}, program),
		"outside": slices.Concat(torchrun, []string{built, "run", "-n", "2"}, program),
	} {
		output, err := command(t, line[0], line[1:]...).CombinedOutput()
		if err != nil || !strings.Contains(string(output), "rank 0 of 2") || !strings.Contains(string(output), "rank 1 of 2") {
			t.Errorf("with torchrun %s: %v\n%s", name, err, output)
		}
	}
}
