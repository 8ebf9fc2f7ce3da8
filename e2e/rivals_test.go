package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// newPlace returns a directory, and the setting that makes it the rendezvous.
func newPlace(t *testing.T) (dir, setting string) {
	dir = filepath.Join(t.TempDir(), "job")
	return dir, "TUTTI_RENDEZVOUS=file://" + dir
}

// emptyOut removes a directory's files, as rm does: what members put back meanwhile stays.
func emptyOut(t *testing.T, dir string) {
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, entry := range entries {
		must(t, os.RemoveAll(filepath.Join(dir, entry.Name())))
	}
}

func TestANewcomerWaitsForPausedMembers(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	_, place := newPlace(t)
	a, b := hosts[0].startMember(place), hosts[0].startMember(place)
	hasMembers(2, a, b)
	takesSteps(a, 1)
	signalAll(syscall.SIGSTOP, a, b)
	near, far := hosts[0].startMember(place), hosts[1].startMember(place)
	for _, newcomer := range []*program{near, far} {
		eventually(t, func() bool {
			return strings.Contains(newcomer.String(), "may only be paused") || len(appliedBy(newcomer)) > 0
		}, "no warning in ", newcomer)
	}
	time.Sleep(3 * time.Second) // so the pause is longer than any entry lasts
	signalAll(syscall.SIGCONT, a, b)
	neverFounded(near)
	neverFounded(far)
	hasMembers(4, a, b, near, far)
}

func TestMembersPutBackWhatADirectoryLost(t *testing.T) {
	for name, delay := range map[string]time.Duration{"at once": 0, "after 4 s": 4 * time.Second} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, place := newPlace(t)
			first := takesSteps(startMember(t, place), 1)
			secret, err := os.ReadFile(dir + "/secret")
			must(t, err)
			emptyOut(t, dir)
			time.Sleep(delay)
			newcomer := takesSteps(startMember(t, place), 1)
			neverFounded(newcomer)
			hasMembers(2, first, newcomer)
			if restored, _ := os.ReadFile(dir + "/secret"); string(restored) != string(secret) {
				t.Error("the directory has another secret")
			}
		})
	}
}

func TestAFullDiskNeitherSplitsAGroupNorHidesItsEnd(t *testing.T) {
	t.Parallel()
	need.Namespaces(t)
	need.Program(t, "nsenter")
	disk := t.TempDir()
	holder := start(t, "unshare", "--mount", "sh", "-ec", `mount -t tmpfs -o size=256k tmpfs "$0"; echo mounted; exec sleep 600`, disk).says("mounted", 1)
	onDisk := func(words ...string) *program {
		return start(t, append([]string{"nsenter", "--mount", "--target", fmt.Sprint(holder.cmd.Process.Pid), "env"}, words...)...)
	}
	member := func() *program { return onDisk(memberWords(t, "TUTTI_RENDEZVOUS=file://"+disk+"/job")...) }
	fill := func() { failsWith(onDisk("sh", "-c", `cat /dev/zero >> "$0"/filler`, disk), "No space") }

	first := takesSteps(member(), 1)
	fill()
	takesSteps(first, 550) // for longer than any entry lasts
	signalAll(syscall.SIGSTOP, first)
	onDisk("rm", disk+"/filler").finish()
	second := member()
	hasRequestOrSteps(first, second)
	signalAll(syscall.SIGCONT, first)
	neverFounded(takesSteps(second, 1))

	fill()
	fill() // a member's own write may have held a page during the first
	third := member()
	third.says("cannot keep this member's record", 1)
	hasMembers(3, first, second, third)

	signalAll(syscall.SIGUSR1, third)
	hasMembers(2, first, second)
	signalAll(syscall.SIGUSR1, first, second)
	first.finish()
	second.finish()
	failsWith(member(), "the job is over")
}

// hasRequestOrSteps waits until a newcomer has made up its mind: it asks to join at the member's door, or runs alone.
func hasRequestOrSteps(member, newcomer *program) {
	member.t.Helper()
	eventually(member.t, func() bool { return joinRequestsAt(member) > 0 || len(appliedBy(newcomer)) > 0 }, "got ", newcomer)
}

func TestANewcomerJoinsJustAfterEtcdRestartedEmpty(t *testing.T) {
	t.Parallel()
	need.Program(t, "etcd")
	h := newHost(t)
	serve := func() *program {
		const url = "http://127.0.0.1:2379"
		return h.start("etcd", "--data-dir", t.TempDir(), "--listen-client-urls", url, "--advertise-client-urls", url, "--unsafe-no-fsync").says("ready to serve client requests", 1)
	}
	member := func(words ...string) *program {
		return h.startMember(append(words, "TUTTI_IFACE=lo", "TUTTI_RENDEZVOUS=etcd://127.0.0.1:2379/job", "TUTTI_SECRET=s")...)
	}
	etcd := serve()
	first := takesSteps(member(), 1)
	etcd.kill()
	first.says("cannot keep this member's record", 1)
	signalAll(syscall.SIGSTOP, first) // so that the newcomer is the first to find etcd empty
	serve()
	newcomer := member()
	time.Sleep(500 * time.Millisecond)
	signalAll(syscall.SIGCONT, first)
	neverFounded(takesSteps(newcomer, 1))

	signalAll(syscall.SIGUSR1, first, newcomer)
	first.finish()
	newcomer.finish()
	failsWith(member(), "the job is over")
	member("TUTTI_JOB=again", "-steps=1").finish()
}

func TestEtcdIsFoundThroughItsSecondAddressAfterASpace(t *testing.T) {
	t.Parallel()
	need.Program(t, "etcd")
	h := newHost(t)
	const url = "http://127.0.0.1:2379"
	h.start("etcd", "--data-dir", t.TempDir(), "--listen-client-urls", url, "--advertise-client-urls", url, "--unsafe-no-fsync")
	hasMembers(1, h.startMember("TUTTI_IFACE=lo", "TUTTI_RENDEZVOUS=etcd://127.0.0.1:1, 127.0.0.1:2379/job", "TUTTI_SECRET=s"))
	// This etcd has no TLS, so a member that asks for it keeps trying.
	withTLS := h.startMember("TUTTI_IFACE=lo", "TUTTI_RENDEZVOUS=etcd://127.0.0.1:2379/job?tls=ON", "TUTTI_SECRET=s")
	withTLS.says("does it want TLS", 1)
}

func TestAByteOrderMarkInTheDirectorysSecretChangesNothing(t *testing.T) {
	t.Parallel()
	dir, place := newPlace(t)
	must(t, os.Mkdir(dir, 0o700))
	must(t, os.WriteFile(dir+"/secret", []byte("\ufeffa secret\r\n"), 0o600))
	first := takesSteps(startMember(t, place), 1)
	neverFounded(takesSteps(startMember(t, place, "TUTTI_SECRET=a secret"), 1))
	hasMembers(2, first)
}

func TestOfTwoGroupsTheOneWithFewerStepsStops(t *testing.T) {
	for name, c := range map[string]struct {
		oldSteps, newSteps int
		newEnds            bool
	}{
		"the old one":                     {oldSteps: 1, newSteps: 250},
		"the old one, after the new ends": {oldSteps: 1, newSteps: 250, newEnds: true},
		"the new one":                     {oldSteps: 300, newSteps: 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, place := newPlace(t)
			old := []*program{startMember(t, place), startMember(t, place)}
			hasMembers(2, old...)
			takesSteps(old[0], c.oldSteps)
			signalAll(syscall.SIGSTOP, old...)
			emptyOut(t, dir)
			rival := takesSteps(startMember(t, place), c.newSteps)
			if c.newEnds {
				signalAll(syscall.SIGUSR1, rival)
				rival.finish()
			}
			signalAll(syscall.SIGCONT, old...)
			losers, winner := old, rival
			if c.oldSteps > c.newSteps {
				losers, winner = []*program{rival}, old[0]
			}
			for _, p := range losers {
				failsWith(p, "superseded")
			}
			if c.newEnds {
				failsWith(startMember(t, place), "the job is over")
				return
			}
			takesSteps(winner, 1)
			neverFounded(takesSteps(startMember(t, place), 1))
			hasMembers(4-len(losers), winner)
		})
	}
}

func TestALateNewcomerLearnsThatTheJobIsOver(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	_, place := newPlace(t)
	a, b, c := hosts[0].startMember(place, "-min=2"), hosts[0].startMember(place, "-min=2"), hosts[1].startMember(place, "-min=2")
	hasMembers(3, a, b, c)
	c.kill() // no one can prove that where the newcomer runs
	hasMembers(2, a, b)
	signalAll(syscall.SIGUSR1, takesSteps(a, 1))
	a.finish()
	hasMembers(1, b)
	// The job goes on while one member does.
	d := hosts[0].startMember(place)
	neverFounded(takesSteps(d, 1))
	signalAll(syscall.SIGKILL, b, d)
	exits(b)
	exits(d)

	hosts[0].startMember(place, "-steps=3").says("closing at step 3", 1).finish()
	for _, h := range hosts {
		failsWith(h.startMember(place, "-steps=3"), "the job is over")
	}
	hosts[1].startMember(place, "TUTTI_JOB=second run", "-steps=3").says("applied 0", 1).finish()
}

func TestADeadGroupIsStartedAgainOnceEachDeathIsProved(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	_, place := newPlace(t)
	old := []*program{hosts[0].startMember(place), hosts[1].startMember(place)}
	hasMembers(2, old...)
	signalAll(syscall.SIGSTOP, old...)
	old[0].kill()
	old[1].kill()
	// With process numbers of its own, a process can prove only the deaths in its network namespace.
	contained := func(h host) *program {
		return h.start(append([]string{"unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env"}, memberWords(t, place)...)...)
	}
	first := contained(hosts[0])
	eventually(t, func() bool { return strings.Contains(first.String(), "set TUTTI_JOB") || len(appliedBy(first)) > 0 }, "got ", first)
	neverFounded(first)
	hasMembers(2, first, contained(hosts[1]))
}

func TestAReplacementThatComesTooLateIsToldSoByTheLauncher(t *testing.T) {
	t.Parallel()
	// Rank 0 is killed. Its replacement, which has no rank, starts the program only when rank 1 has finished.
	const script = `case $TUTTI_RANK in
		0) "$0" > output & until grep -qs applied output; do sleep 0.05; done; kill -9 $!; exit 1;;
		1) "$0" -steps=100; touch finished;;
		*) until [ -e finished ]; do sleep 0.05; done; exec "$0";;
	esac`
	output := start(t, built(t, "tutti"), "run", "-n", "2", "--elastic", "--respawn", "--", "sh", "-c", script, memberProgram(t)).finish()
	if !strings.Contains(output, "the job is over") || strings.Count(output, "replaced") != 1 {
		t.Errorf("got %s", output)
	}
}
