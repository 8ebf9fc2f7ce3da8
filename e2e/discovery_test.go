package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// switched returns hosts that have 192.0.2.1 and so on, and the one that joins them, which has 192.0.2.100.
func switched(t *testing.T, count int) (hosts []host, hub host) {
	hub = newHost(t)
	hub.ip("link add hub type bridge")
	hub.bringUp("hub", v4, 100)
	for i := range count {
		h, device := newHost(t), fmt.Sprint("eth", i)
		h.connect(hub, device)
		h.bringUp(device, v4, i+1)
		hub.ip("link set " + device + " master hub up")
		hosts = append(hosts, h)
	}
	return hosts, hub
}

var change = regexp.MustCompile(`(\d+) members at step \d+\n`)

// hasMembers waits until that is the size of every program's group.
func hasMembers(size int, programs ...*program) {
	for _, p := range programs {
		p.t.Helper()
		eventually(p.t, func() bool {
			changes := change.FindAllStringSubmatch(p.String(), -1)
			return len(changes) > 0 && changes[len(changes)-1][1] == fmt.Sprint(size)
		}, "want ", size, " members, got ", p)
	}
}

func TestAGroupOnEtcdOutlivesItsFounderAndEtcd(t *testing.T) {
	t.Parallel()
	need.Program(t, "etcd")
	need.Program(t, "openssl")
	hosts, hub := switched(t, 3)
	dir := t.TempDir()
	cert, key := dir+"/cert.pem", dir+"/key.pem"
	start(t, "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:192.0.2.100", "-out", cert, "-keyout", key).finish()
	serve := func() *program {
		const url = "https://192.0.2.100:2379"
		return hub.start("etcd", "--data-dir", dir+"/data", "--listen-client-urls", url, "--advertise-client-urls", url, "--unsafe-no-fsync",
			"--cert-file", cert, "--key-file", key, "--client-cert-auth", "--trusted-ca-file", cert)
	}
	member := func(h host, environment ...string) *program {
		return h.start(slices.Concat([]string{
			fmt.Sprintf("TUTTI_RENDEZVOUS=etcd://192.0.2.100:2379/job?ca=%s&cert=%[1]s&key=%s", cert, key), "TUTTI_SECRET=a secret", "TUTTI_TLS=on", "TUTTI_SILENCE_LIMIT=10s",
		}, environment, []string{built(t, "anywhere"), "-steps", "100000"})...)
	}
	first := member(hosts[0]) // before there is an etcd
	etcd := serve()
	hasMembers(1, first)
	second, third, stranger := member(hosts[1]), member(hosts[2]), member(hosts[2], "TUTTI_SECRET=another job's")
	hasMembers(3, first, second, third)

	etcd.kill()
	first.kill()
	hasMembers(2, second, third)
	eventually(t, func() bool {
		return regexp.MustCompile(`"collectives":\d\d`).MatchString(hosts[1].start(built(t, "tutti"), "status", "--json").finish())
	}, "the repaired group made no steps")
	fourth := member(hosts[0])
	etcd = serve()
	if hasMembers(3, second, third, fourth); len(change.FindAllString(fourth.String(), -1)) != 1 {
		t.Errorf("the newcomer was alone first:\n%s", fourth)
	}

	etcd.kill()
	must(t, os.RemoveAll(dir+"/data"))
	serve()
	eventually(t, func() bool {
		keys, _ := exec.Command("nsenter", append(hub.enter()[1:], "etcdctl", "--endpoints=https://192.0.2.100:2379", "--cacert", cert, "--cert", cert, "--key", key, "get", "--prefix", "/")...).Output()
		return strings.Count(string(keys), "/job/tutti/") >= 4 && !strings.Contains(string(keys), "secret")
	}, "the members did not put their entries back")
	hasMembers(4, member(hosts[1]), second)
	hasMembers(1, stranger)

	fixed := func(rank int) *program {
		return hosts[rank].start(fmt.Sprintf("TUTTI_RENDEZVOUS=etcd://192.0.2.100:2379/job?ca=%s&cert=%[1]s&key=%s", cert, key), "TUTTI_SECRET=a secret",
			fmt.Sprint("JOB_COMPLETION_INDEX=", rank), "TUTTI_SIZE=2", "TUTTI_JOB=fixed", built(t, "tutti"), "bench", "--sizes", "8", "--duration", "1ms")
	}
	if zero, one := fixed(0), fixed(1); !strings.Contains(zero.finish()+one.finish(), "allreduce, 2 ranks") {
		t.Errorf("got %s%s", zero, one)
	}
}

func TestProcessesStartedAtOnceFormOneGroupBesideLeftovers(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "a job")
	for range 3 {
		var all []*program
		for range 6 {
			all = append(all, start(t, "TUTTI_RENDEZVOUS=file://"+dir, "TUTTI_SILENCE_LIMIT=10s", built(t, "anywhere"), "-steps", "100000"))
		}
		hasMembers(6, all...)
		founders := 0
		for _, p := range all {
			founders += strings.Count(p.String(), "1 members")
		}
		if founders != 1 {
			t.Fatalf("%d founded a group: %s", founders, all)
		}
		for _, p := range all {
			p.kill()
		}
	}
}

func TestHostsWithTheSameBridgeFormOneGroup(t *testing.T) {
	t.Parallel()
	hosts, dir := [2]host{newHost(t), newHost(t)}, t.TempDir()
	for _, h := range hosts { // made first, so that it is listed first
		h.ip("link add docker0 type bridge", "link add inner master docker0 up type veth peer name outer", "link set outer up")
		h.bringUp("docker0", "172.17.0.1/16", 0)
	}
	hosts[0].connect(hosts[1], "eth0")
	var all []*program
	for i, h := range hosts {
		h.bringUp("eth0", v4, i+1)
		all = append(all, h.start("TUTTI_RENDEZVOUS=file://"+dir, built(t, "anywhere"), "-steps", "100000"))
	}
	hasMembers(2, all...)
}
