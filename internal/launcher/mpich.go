package launcher

import (
	"net"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// hydraProxies are the names of the process that starts an MPICH job's ranks on each host.
var hydraProxies = []string{"hydra_pmi_proxy", "pmi_proxy"}

// finishMPICH names the job after its proxy, since no variable names it. Each job has a proxy of its own
// on a host, and all of a job's proxies are given the address at which its mpirun listens.
func finishMPICH(p *Place, get environment) {
	proxy, found := findProxy(get)
	if !found {
		return
	}
	p.Attempt = proxy.identity()
	p.Unique = p.OneHost
	arguments := proxy.list("cmdline")
	flag := slices.Index(arguments, "--control-port")
	if flag < 0 || flag+1 == len(arguments) {
		return
	}
	p.Job = arguments[flag+1]
	if host, _, _ := net.SplitHostPort(p.Job); IsLoopback(host) {
		p.Job += sys.BootID() + proxy.namespace("net")
	}
	p.JobAtHost = p.Job
	p.Unique = true
}

// findProxy fails if the proxy is outside this process's PID namespace.
func findProxy(get environment) (proxy process, found bool) {
	ancestors := ancestry()
	if i := slices.IndexFunc(ancestors, func(p process) bool { return p.isNamed(hydraProxies) }); i >= 0 {
		return ancestors[i], true
	}
	// A process whose parent has ended still has its socket to the proxy.
	if fd, err := strconv.Atoi(get("PMI_FD")); err == nil {
		if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			proxy, err = readProcess(strconv.Itoa(int(peer.Pid)))
			return proxy, err == nil
		}
	}
	// Otherwise it is whatever set the variables. Process 1 may only have adopted this one.
	setter := max(inheritanceDepth(ancestors, get, "PMI_RANK", "PMI_SIZE"), 1)
	if setter >= len(ancestors) || ancestors[setter].id == "1" {
		return proxy, false
	}
	return ancestors[setter], true
}
