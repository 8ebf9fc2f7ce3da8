package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const (
	clusterHosts = 4
	linkRate     = 1e9 // bits a second, each way
	linkDelay    = 5   // milliseconds from host to host
	hostDevice   = "wire"
)

// cluster is some network namespaces, each with a shaped link to a bridge in one more.
type cluster struct {
	hosts     []string // the process that holds each namespace
	processes []*exec.Cmd
}

func hostAddress(host int) string { return fmt.Sprint("198.51.100.", host+1) }

// start runs a command until close, or until this process dies. It is the first of a PID namespace, so its children end with it.
func (c *cluster) start(namespaces uintptr, words ...string) (pid string, err error) {
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces | syscall.CLONE_NEWPID, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return "", err
	}
	c.processes = append(c.processes, cmd)
	return strconv.Itoa(cmd.Process.Pid), nil
}

func (c *cluster) close() {
	for _, p := range c.processes {
		_ = p.Process.Kill()
		_ = p.Wait()
	}
}

// within returns the command that runs a line in the network namespace of a process.
func within(pid, line string) []string {
	return strings.Fields("nsenter --net --target " + pid + " " + line)
}

func runWithin(pid string, lines ...string) error {
	for _, line := range lines {
		if err := command("nsenter", within(pid, line)[1:]...); err != nil {
			return err
		}
	}
	return nil
}

func (c *cluster) build(hosts int, delayed bool) error {
	hub, err := c.start(syscall.CLONE_NEWNET, "sleep", "infinity")
	if err == nil {
		err = runWithin(hub, "ip link add hub up type bridge")
	}
	for host := 0; host < hosts && err == nil; host++ {
		err = c.addHost(hub, delayed)
	}
	return err
}

func (c *cluster) addHost(hub string, delayed bool) error {
	host, err := c.start(syscall.CLONE_NEWNET, "sleep", "infinity")
	if err != nil {
		return err
	}
	port, address := fmt.Sprint("port", len(c.hosts)), hostAddress(len(c.hosts))
	c.hosts = append(c.hosts, host)
	wire := []string{"ip link add " + port + " type veth peer name " + hostDevice + " netns " + host}
	if delayed {
		wire = []string{
			"ip tuntap add " + port + " mode tap",
			"ip tuntap add " + hostDevice + " mode tap",
			"ip link set " + hostDevice + " netns " + host,
		}
	}
	// The bucket holds 2 ms of traffic, so that a late timer costs no bandwidth, and the queue 20 ms.
	shape := fmt.Sprintf(" root tbf rate %.0f burst 256k latency 20ms", linkRate)
	if err := runWithin(hub, append(wire, "tc qdisc add dev "+port+shape, "ip link set "+port+" master hub up")...); err != nil {
		return err
	}
	err = runWithin(host, "tc qdisc add dev "+hostDevice+shape, "ip address add "+address+"/24 dev "+hostDevice,
		"ip link set lo up", "ip link set "+hostDevice+" up")
	if err == nil && delayed {
		// wirefilter stands in for netem, which not every kernel has. A frame is delayed once, on its way to the bridge.
		_, err = c.start(0, slices.Concat([]string{"dpipe"}, within(host, "vde_plug tap://"+hostDevice),
			[]string{"=", "wirefilter", "-d", fmt.Sprint("LR", linkDelay), "="}, within(hub, "vde_plug tap://"+port))...)
	}
	return err
}

// launch returns a command that runs a program as so many ranks on each host.
func (c *cluster) launch(ranks int, program ...string) []string {
	script := fmt.Sprintf(`hosts=(%s); host=$((TUTTI_RANK / %d))
		TUTTI_HOST_ID=host$host TUTTI_IFACE=%s TUTTI_RENDEZVOUS=%s:7000 exec nsenter --net --target ${hosts[host]} "$@"`,
		strings.Join(c.hosts, " "), ranks, hostDevice, hostAddress(0))
	return append([]string{cached("tutti"), "run", "-n", strconv.Itoa(ranks * len(c.hosts)), "bash", "-c", script, "rank"}, program...)
}
