package e2e

import (
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// host is a network namespace, which lasts as long as the idle process that made it.
type host struct {
	t   *testing.T
	pid string
}

func newHost(t *testing.T) host {
	need.Namespaces(t)
	need.Program(t, "ip")
	need.Program(t, "nsenter")
	holder := spawn(t, []string{"unshare", "--net"})
	job{holder}.do(order{Do: "compute"}) // so it is in its namespace
	h := host{t, strconv.Itoa(holder.cmd.Process.Pid)}
	h.ip("link set lo up")
	return h
}

func (h host) enter() []string { return []string{"nsenter", "--net", "--target", h.pid} }

func (h host) ip(commands ...string) {
	h.t.Helper()
	cmd := exec.Command("nsenter", append(h.enter()[1:], "ip", "-batch", "-")...)
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if output, err := cmd.CombinedOutput(); err != nil {
		h.t.Fatalf("ip %q: %v: %s", commands, err, output)
	}
}

// connect joins two hosts by a cable.
func (h host) connect(other host, device string) {
	h.ip("link add " + device + " type veth peer name " + device + " netns " + other.pid)
}

// bringUp gives a device the addresses in a list, where N stands for the host's number.
func (h host) bringUp(device, addresses string, number int) {
	for address := range strings.FieldsSeq(strings.ReplaceAll(addresses, "N", strconv.Itoa(number))) {
		if strings.Contains(address, ":") {
			address += " nodad"
		}
		h.ip("address add dev " + device + " " + address)
	}
	h.ip("link set " + device + " up")
}

// spawn starts ranks that choose their interfaces themselves.
func (h host) spawn(ranks int, environment ...string) (j job) {
	for range ranks {
		j = append(j, spawn(h.t, h.enter(), append([]string{"TUTTI_IFACE="}, environment...)...))
	}
	return j
}

const (
	v4 = "192.0.2.N/24"
	v6 = "2001:db8::N/64"
)

func TestHostsInNamespacesGiveExactResults(t *testing.T) {
	for name, c := range map[string]struct {
		addresses [2]string
		bridge    string // on each host, leading nowhere
	}{
		"IPv4":                  {addresses: [2]string{v4, v4}},
		"IPv6":                  {addresses: [2]string{v6, v6}},
		"both, and IPv6 only":   {addresses: [2]string{v4 + " " + v6, v6}},
		"IPv4 only, and both":   {addresses: [2]string{v4, v4 + " " + v6}},
		"IPv4, the same bridge": {addresses: [2]string{v4, v4}, bridge: "172.17.0.1/16"},
		"IPv6, the same bridge": {addresses: [2]string{v6, v6}, bridge: "172.17.0.1/16 fd00::1/64"},
		"bridges of one subnet": {addresses: [2]string{v4, v4}, bridge: "172.17.0.N/16"},
	} {
		for _, ranks := range [][2]int{{2, 3}, {1, 4}} {
			t.Run(fmt.Sprintf("%s/%d+%d", name, ranks[0], ranks[1]), func(t *testing.T) {
				t.Parallel()
				hosts := [2]host{newHost(t), newHost(t)}
				for i, h := range hosts {
					if c.bridge != "" { // made first, so that it is listed first
						h.ip("link add docker0 type bridge", "link add inner master docker0 up type veth peer name outer", "link set outer up")
						h.bringUp("docker0", c.bridge, i+1)
					}
				}
				hosts[0].connect(hosts[1], "eth0")
				var j job
				for i, h := range hosts {
					h.bringUp("eth0", c.addresses[i], i+1)
					// With one port number on both, a dial to the bridge does get an answer.
					j = append(j, h.spawn(ranks[i], "TUTTI_PORT_RANGE=20000-20009")...)
				}
				if ranks[0] == 2 {
					j[0], j[3] = j[3], j[0] // ranks of a host need not be consecutive, and either host may make the ID
				}
				j.init()
				for _, count := range []int{1, 1001, 60_001} {
					j.do(order{Do: "exercise", Count: count})
				}
				j.do(order{Do: "close and exit"})
			})
		}
	}
}

// cabledHosts returns two hosts, which "link set eth0 down" on either cuts apart.
func cabledHosts(t *testing.T) [2]host {
	hosts := [2]host{newHost(t), newHost(t)}
	hosts[0].connect(hosts[1], "eth0")
	for i, h := range hosts {
		h.bringUp("eth0", v4, i+1)
	}
	return hosts
}

// switchedHosts returns hosts that each have a cable to the bridge "switch" in one more. Host i's is the device eth<i>.
func switchedHosts(t *testing.T, count int) (hub host, hosts []host) {
	hub = newHost(t)
	hub.ip("link add switch up type bridge")
	for i := range count {
		h, device := newHost(t), fmt.Sprint("eth", i)
		hub.connect(h, device)
		hub.ip("link set " + device + " master switch up")
		h.bringUp(device, v4, i+1)
		hosts = append(hosts, h)
	}
	return hub, hosts
}

func TestConnectionsBetweenMachinesHaveTheSystemsCongestionControl(t *testing.T) {
	t.Parallel()
	need.Program(t, "ss")
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(1), hosts[1].spawn(1)).init().verify()
	for i, h := range hosts {
		const script = `cat /proc/sys/net/ipv4/tcp_congestion_control; ss --tcp --info --no-header --oneline state established dst "$0"`
		output, err := exec.Command("nsenter", append(h.enter()[1:], "sh", "-ec", script, fmt.Sprint("192.0.2.", 2-i))...).Output()
		must(t, err)
		system, sockets, _ := strings.Cut(strings.TrimSpace(string(output)), "\n")
		for socket := range strings.SplitSeq(sockets, "\n") {
			if !slices.Contains(strings.Fields(socket), system) {
				t.Errorf("want %s, got %q", system, socket)
			}
		}
	}
	j.do(order{Do: "close and exit"})
}

func TestAHostThatIsCutOffIsSilent(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(2, silenceSetting), hosts[1].spawn(1, silenceSetting)).init()
	j.do(order{Do: "sum until it fails", Count: 100_000})
	hosts[1].ip("link set eth0 down")
	j[:2].blame(2, "it is silent", time.Now(), silence+time.Second)
	if r := j[2].hear(); r.Culprit < 0 {
		t.Errorf("the rank that was cut off got %q", r.Err)
	}
}

func TestAnUnreachableRankIsNamedWithTheAddressesTried(t *testing.T) {
	t.Parallel()
	hosts := cabledHosts(t)
	j := slices.Concat(hosts[0].spawn(1, silenceSetting), hosts[1].spawn(1, silenceSetting, "TUTTI_ADVERTISED_ADDRESS=192.0.2.77:1234"))
	id := j[:1].do(order{Do: "make an ID"})[0].ID
	for rank, p := range j {
		p.tell(order{Do: "init", ID: id, Size: len(j), Rank: rank})
	}
	j.blame(1, "192.0.2.77:1234", time.Now(), patience)
}
