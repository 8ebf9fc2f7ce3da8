package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	seen "github.com/tutti-ccl/tutti/internal/status"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

const secretSetting = "TUTTI_SECRET=the secret of a test"

func (p *process) pid() string { return strconv.Itoa(p.cmd.Process.Pid) }

func ask(t *testing.T, member string, flags ...string) seen.Communicator {
	t.Helper()
	var answer struct{ Communicators []seen.Communicator }
	must(t, json.Unmarshal([]byte(start(t, append([]string{secretSetting, built(t, "tutti"), "status", "--json", member}, flags...)...).finish()), &answer))
	return answer.Communicators[0]
}

func TestStatusNamesTheRankThatAllAreWaitingFor(t *testing.T) {
	for name, culprit := range map[string]int{seen.Idle: 5, seen.Silent: 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			built(t, "tutti")
			j := layout("aaabbbcd").spawn(t, secretSetting, "TUTTI_SILENCE_LIMIT=2m", "TUTTI_TLS=on").keepWarnings().init()
			j.do(order{Do: "exercise", Count: 10})
			before := ask(t, j[0].pid())
			if before.Stall != nil || before.Ranks[7].Host != "host-d" || before.Ranks[7].Links[0].Transport != "tcp" {
				t.Errorf("got %+v", before)
			}
			if name == seen.Silent {
				j[culprit].signal(syscall.SIGSTOP)
			}
			j.without(culprit).tell(order{Do: "sum", Count: 1})
			began, got := time.Now(), before
			eventually(t, func() bool {
				got = ask(t, before.Ranks[6].Address)
				return got.Stall != nil && got.Stall.Waiting == 7
			}, "got no stall of all ranks")
			if t.Log("named after", time.Since(began)); !slices.Equal(got.Stall.Ranks, []int{culprit}) || got.Ranks[culprit].State != name || got.Stall.Seconds <= 0 {
				t.Errorf("got %+v", got)
			}
			watching := start(t, built(t, "tutti"), "status", "--watch", j[0].pid())
			watching.says(fmt.Sprintf("7 waiting for rank %d on host-%c (%s).", culprit, 'a'+culprit/3, name), 2).says("AllReduce(1 int64, Sum) #", 7)

			for secret, words := range map[string]string{"": "needs a secret", "wrong": "with another secret"} {
				if p := start(t, "TUTTI_SECRET="+secret, built(t, "tutti"), "status", before.Ranks[0].Address); p.ended() == nil || !strings.Contains(p.String(), words) {
					t.Errorf("with the secret %q, got %s", secret, p)
				}
			}
			j[culprit].signal(syscall.SIGCONT)
			j[culprit].tell(order{Do: "sum", Count: 1})
			j.succeed()
		})
	}
}

// readTrace returns the calls of each process in a trace, with a ! for one that failed.
func readTrace(t *testing.T, path string) map[int][]string {
	text, err := os.ReadFile(path)
	must(t, err)
	var events []seen.Event
	must(t, json.Unmarshal(text, &events))
	calls, open := make(map[int][]string), make(map[string]int)
	for _, e := range events {
		if open[e.ID] += map[string]int{"b": 1, "e": -1}[e.Phase]; e.Phase != "X" && e.Phase != "b" {
			continue
		}
		if time.Since(time.UnixMicro(int64(e.At))).Abs() > 5*patience || e.Duration < 0 {
			t.Errorf("got %+v", e)
		}
		calls[e.Process] = append(calls[e.Process], e.Name+map[bool]string{true: "!"}[e.Args["failure"] != nil])
	}
	for id, ends := range open {
		if ends != 0 {
			t.Errorf("the message %s has no end", id)
		}
	}
	return calls
}

func TestTracesAreWrittenOnRequestAndOnFailure(t *testing.T) {
	t.Parallel()
	built(t, "tutti")
	dir := t.TempDir()
	j := layout("aab").spawn(t, "TUTTI_TRACE_DIR="+dir+"/new").init()
	j.do(order{Do: "exercise", Count: 10})
	ask(t, j[1].pid(), "--trace", dir+"/live.json")
	if calls := readTrace(t, dir+"/live.json"); len(calls) != 3 || len(calls[3]) != 11 || calls[3][0] != "AllReduce" || !slices.Contains(calls[1], "Recv") {
		t.Errorf("got %v", calls)
	}
	j[:2].tell(order{Do: "sum", Count: 1})
	eventually(t, func() bool { s := ask(t, j[0].pid()).Stall; return s != nil && s.Waiting == 2 }, "they did not wait")
	j[:2].blame(2, "it died", j[2].signal(syscall.SIGKILL), patience)
	files, _ := filepath.Glob(dir + "/new/*.json")
	if calls := readTrace(t, files[0]); len(files) != 1 || len(calls) != 2 || calls[1][11] != "AllReduce!" || calls[2][11] != "AllReduce!" {
		t.Errorf("got %v in %v", calls, files)
	}
}

func TestEachProcessServesMetricsThatPromtoolAccepts(t *testing.T) {
	t.Parallel()
	need.Program(t, "promtool")
	need.Program(t, "curl")
	hosts := cabledHosts(t)
	job := hosts[0].start(secretSetting, "TUTTI_METRICS=9400", "TUTTI_TRANSPORT=tcp", built(t, "tutti"), "run", "-n", "2", "--elastic", built(t, "anywhere"), "-steps", "100000")
	scrape := func(from host, address string) string {
		text, _ := exec.Command("nsenter", append(from.enter()[1:], "curl", "--silent", "--noproxy", "*", address+"/metrics")...).Output()
		return string(text)
	}
	job.says("2 members", 2)
	for _, address := range []string{"127.0.0.1:9400", "127.0.0.1:9401"} {
		var text string
		eventually(t, func() bool {
			text = scrape(hosts[0], address)
			return strings.Contains(text, `tutti_operation_duration_seconds_count{operation="AllReduce"}`)
		}, "no AllReduce was counted")
		check := exec.Command("promtool", "check", "metrics")
		check.Stdin = strings.NewReader(text)
		if output, err := check.CombinedOutput(); err != nil || strings.Contains(text, "secret") ||
			!strings.Contains(text, `tutti_membership_changes_total{call="InitFromEnv"} 1`) || !strings.Contains(text, `tutti_link_changes_total{change="link",outcome="success"} 1`) {
			t.Errorf("%v: %s\n%s", err, output, text)
		}
	}
	if text := scrape(hosts[1], "192.0.2.1:9400"); text != "" {
		t.Error("they are served beyond loopback")
	}
}

func TestStatusSeesWhomAShrinkWaitsFor(t *testing.T) {
	t.Parallel()
	built(t, "tutti")
	j := layout("aaab").spawn(t).init()
	j[:2].tell(order{Do: "shrink", Exclude: []int{3}})
	eventually(t, func() bool {
		s := ask(t, j[3].pid()).Stall
		return s != nil && s.Waiting == 2 && slices.Equal(s.Ranks, []int{2})
	}, "rank 2 was not named")
	j[2].tell(order{Do: "shrink", Exclude: []int{3}})
	j[:3].succeed()
}
