package main

import (
	"bufio"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// script returns the arguments that run a shell script as that many ranks.
func script(t *testing.T, ranks int, text string) []string {
	need.Program(t, "sh")
	return []string{"run", "-n", fmt.Sprint(ranks), "--", "sh", "-c", text}
}

func sortedLines(text string) []string { return slices.Sorted(strings.Lines(text)) }

// start returns once a command has printed that many lines, and the rest can be scanned.
func start(t *testing.T, cmd *exec.Cmd, count int) (lines []string, rest *bufio.Scanner) {
	t.Helper()
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	for rest = bufio.NewScanner(stdout); len(lines) < count; lines = append(lines, rest.Text()) {
		if !rest.Scan() {
			t.Fatalf("it printed only %q, and ended with %v", lines, cmd.Wait())
		}
	}
	return lines, rest
}

func TestOutputIsTaggedByRankInWholeLines(t *testing.T) {
	stdout, stderr := invoke(t, 0, script(t, 3, `
		i=0; while [ $((i += 1)) -le 200 ]; do printf "rank $TUTTI_RANK "; printf "line $i\n"; done
		printf '%0100000d\n\nunfinished' 0; echo "trouble $TUTTI_RANK" >&2`)...)
	got := make(map[string]string)
	for line := range strings.Lines(stdout) {
		tag, text, _ := strings.Cut(line, " ")
		got[tag] += text
	}
	for rank := range 3 {
		var want strings.Builder
		for i := range 200 {
			fmt.Fprintf(&want, "rank %d line %d\n", rank, i+1)
		}
		fmt.Fprintf(&want, "%0100000d\n\nunfinished\n", 0)
		if text := got[fmt.Sprintf("[%d]", rank)]; text != want.String() || len(got) != 3 {
			t.Errorf("rank %d, of %d tags, printed %.4000q", rank, len(got), text)
		}
	}
	if !slices.Equal(sortedLines(stderr), []string{"[0] trouble 0\n", "[1] trouble 1\n", "[2] trouble 2\n"}) {
		t.Errorf("standard error has %q", stderr)
	}
}

func TestAProgressBarShowsBeforeItsLineEnds(t *testing.T) {
	cmd := command(t, built, script(t, 1, `printf 'one\r\n10%%\r20%%'; cat; printf '\r30%%\n'`)...)
	stdin, err := cmd.StdinPipe()
	check(t, err)
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	output := bufio.NewReader(stdout)
	early, err := output.ReadString('%')
	check(t, err)
	check(t, stdin.Close())
	late, err := io.ReadAll(output)
	check(t, err)
	check(t, cmd.Wait())
	if got := early + string(late); got != "[0] one\r\n[0] 10%\r[0] 20%\r[0] 30%\n" {
		t.Errorf("got %q", got)
	}
}

func TestRanksGetLoopbackWhateverTheCallerHasSetAndASecret(t *testing.T) {
	for _, name := range []string{"RANK", "SIZE", "IFACE", "ADVERTISED_ADDRESS", "RENDEZVOUS"} {
		t.Setenv("TUTTI_"+name, "stale")
	}
	secrets := make(map[string]bool)
	for range 2 {
		stdout, _ := invoke(t, 0, script(t, 2, `echo $TUTTI_RANK/$TUTTI_SIZE $TUTTI_IFACE $TUTTI_ADVERTISED_ADDRESS $TUTTI_RENDEZVOUS $TUTTI_SECRET`)...)
		var port int
		var secret string
		lines := sortedLines(stdout)
		_, err := fmt.Sscanf(strings.Join(lines, ""), "[0] 0/2 lo 127.0.0.1:%d %s", &port, &secret)
		if err != nil || len(secret) < 24 || secrets[secret] || !slices.Equal(lines[1:], []string{fmt.Sprintf("[1] 1/2 lo 127.0.0.1:%d %s\n", port, secret)}) {
			t.Fatalf("the ranks got %q, after the secrets %v", lines, secrets)
		}
		secrets[secret] = true
	}
	t.Setenv("TUTTI_SECRET", "the caller's")
	if stdout, _ := invoke(t, 0, script(t, 1, "echo $TUTTI_SECRET")...); stdout != "[0] the caller's\n" {
		t.Errorf("got %q", stdout)
	}
}

func TestOnlyRankZeroReadsStandardInput(t *testing.T) {
	cmd := command(t, built, script(t, 3, "cat")...)
	cmd.Stdin = strings.NewReader("input\n")
	if got, err := cmd.Output(); string(got) != "[0] input\n" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
}

// waiting is a script that lasts until a signal. A shell runs traps during wait, but not during sleep.
const waiting = `sleep 100 & echo ready; wait`

func TestSignalsReachEveryRank(t *testing.T) {
	for name, signal := range map[string]syscall.Signal{"INT": unix.SIGINT, "TERM": unix.SIGTERM, "QUIT": unix.SIGQUIT, "USR1": unix.SIGUSR1} {
		cmd := command(t, built, script(t, 2, "trap 'echo caught; exit 0' "+name+"; "+waiting)...)
		_, rest := start(t, cmd, 2)
		check(t, cmd.Process.Signal(signal))
		var got []string
		for rest.Scan() {
			got = append(got, rest.Text())
		}
		slices.Sort(got)
		if err := cmd.Wait(); err != nil || !slices.Equal(got, []string{"[0] caught", "[1] caught"}) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestJobUnderNohupOutlastsAHangUp(t *testing.T) {
	need.Program(t, "nohup")
	cmd := command(t, "nohup", append([]string{built}, script(t, 2, "trap 'exit 0' TERM; "+waiting)...)...)
	start(t, cmd, 2)
	check(t, cmd.Process.Signal(unix.SIGHUP))
	check(t, cmd.Process.Signal(unix.SIGTERM))
	check(t, cmd.Wait())
}

func TestExitCodeIsTheFirstFailures(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		args []string
		code int
		want string
	}{
		"others fail later":  {script(t, 3, `[ $TUTTI_RANK = 1 ] && exit 7; trap 'exit 9' TERM; `+waiting), 7, "rank 1: exit status 7"},
		"others ignore TERM": {script(t, 2, `[ $TUTTI_RANK = 1 ] && exit 7; trap '' TERM; `+waiting), 7, "rank 1: exit status 7"},
		"killed":             {script(t, 2, `[ $TUTTI_RANK = 0 ] || kill -KILL $$`), 137, "rank 1: signal: killed"},
		"not on the PATH":    {[]string{"run", "-n", "2", "no-such-program"}, 127, "no-such-program"},
		"no such file":       {[]string{"run", "-n", "2", "./no-such-program"}, 127, "no-such-program"},
		"not executable":     {[]string{"run", "-n", "2", "./main.go"}, 126, "permission denied"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if _, stderr := invoke(t, test.code, test.args...); !strings.Contains(stderr, test.want) {
				t.Errorf("got %q, want %q", stderr, test.want)
			}
		})
	}
}

func TestNoProcessOutlivesTheLauncher(t *testing.T) {
	// On USR1 the ranks exit well, and leave their children behind.
	for _, signal := range []syscall.Signal{unix.SIGKILL, unix.SIGUSR1} {
		cmd := command(t, built, script(t, 2, `trap '' USR1 TERM HUP; sleep 100 & trap 'exit 0' USR1; echo $$; echo $!; wait`)...)
		lines, _ := start(t, cmd, 4)
		processes := make(map[string]int)
		for _, line := range lines {
			var rank, pid int
			_, err := fmt.Sscanf(line, "[%d] %d", &rank, &pid)
			check(t, err)
			if processes[line], err = unix.PidfdOpen(pid, 0); err != nil {
				need.Skip(t, "pidfd_open: "+err.Error())
			}
		}
		check(t, cmd.Process.Signal(signal))
		if err := cmd.Wait(); (err != nil) != (signal == unix.SIGKILL) {
			t.Errorf("after %v the launcher ended with %v", signal, err)
		}
		for line, pidfd := range processes {
			if !exits(pidfd) {
				t.Errorf("after %v, process %s lives on", signal, line)
				_ = unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0)
			}
			_ = unix.Close(pidfd)
		}
	}
}

func exits(pidfd int) bool {
	for began := time.Now(); time.Since(began) < hangLimit/4; { // a signal may cut a poll short
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 1000); n > 0 {
			return true
		}
	}
	return false
}
