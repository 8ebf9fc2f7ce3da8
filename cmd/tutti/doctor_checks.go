package main

import (
	"fmt"
	"net"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

// diagnose examines the machine under some settings, and the GPU with the given ordinal. It gives RDMA ports to that many ranks.
func diagnose(values *settings.Values, ordinal, ranks int) diagnosis {
	gpus, gpusErr := topo.VisibleGPUs()
	d := diagnosis{
		CPU:        examineCPU(),
		CUDA:       gpuReport{Report: cuda.Assess(cuda.Probe(ordinal))},
		Interfaces: examineInterfaces(values),
		Topology:   examineTopology(gpus, gpusErr),
		GPUDirect:  examineGPUDirect(ordinal),
		LocalRanks: []localRank{},
	}
	if values.Transports.Has(kind.RDMA) {
		d.LocalRanks = assignPorts(network.RDMA(values), gpus, ranks)
	}
	if d.CUDA.Fallback != nil {
		d.CUDA.Remedy = gpuRemedies[d.CUDA.Fallback.Reason]
	}
	for _, t := range []struct {
		kind    kind.Kind
		examine func() finding
	}{
		{kind.Shm, examineShm},
		{kind.RDMA, func() finding { return examineRDMA(network.RDMA(values)) }},
		{kind.TCP, func() finding { return examineTCP(values) }},
	} {
		f := found(t.kind.String(), false, "add it to TUTTI_TRANSPORT", "TUTTI_TRANSPORT rules it out")
		if values.Transports.Has(t.kind) {
			f = t.examine()
		}
		d.Transports = append(d.Transports, f)
	}
	d.Limits = []finding{
		examineLimit("files", unix.RLIMIT_NOFILE, 1024, "raise ulimit -n to 1024 or more"),
		examineLimit("memlock", unix.RLIMIT_MEMLOCK, 8<<20, "for RDMA, set ulimit -l unlimited"),
	}
	d.Settings = make(map[string]string)
	for _, s := range settings.Table {
		if text := values.Text(s); text != "" {
			d.Settings[s.Variable] = cuda.Sanitize(text)
		}
	}
	return d
}

var gpuRemedies = map[cuda.Reason]string{
	cuda.FeatureNotBuilt: "build without the tag nocuda",
	cuda.DriverRuntimeFailure: "install NVIDIA's driver, 525 or later, and check that nvidia-smi works; " +
		"a container needs the GPU passed in",
	cuda.DeviceUnavailable:               "check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists the GPU",
	cuda.UnsupportedHardware:             "use a newer GPU",
	cuda.KernelSpecializationUnavailable: "update the driver to 525 or later, and check that the GPU has free memory",
}

func examineCPU() finding {
	cores := fmt.Sprintf("%s, %d cores", runtime.GOARCH, runtime.NumCPU())
	if quota, _ := sys.Quota(); quota > 0 {
		cores += fmt.Sprintf(", with a quota of %g", float64(quota)/1000)
	}
	if reduce.Vectorised() {
		return found("cpu", true, "", cores, reduce.Kernels()+": reductions are vectorised")
	}
	f := found("cpu", true, "", cores, "no AVX2 with F16C: reductions use the portable kernels, which are slower")
	if runtime.GOARCH == "amd64" {
		f.Remedy = "in a virtual machine, pass the host's processor features through"
	}
	return f
}

func examineShm() finding {
	const remedy = "allow memfd_create in the container's system-call filter"
	descriptors, err := shm.Create(2, false)
	if err != nil {
		return found("shm", false, remedy, err.Error())
	}
	defer descriptors.Close()
	segment, err := descriptors.Map(2, 0)
	if err != nil {
		return found("shm", false, remedy, err.Error())
	}
	segment.Close()
	return found("shm", true, "", "between the ranks of this machine")
}

func examineTCP(values *settings.Values) finding {
	addresses, err := socket.LocalAddresses(values.Interfaces)
	if err != nil {
		return found("tcp", false, "bring an interface up, or correct TUTTI_IFACE", err.Error())
	}
	return found("tcp", true, "", fmt.Sprint("on ", addresses))
}

// examineInterfaces examines the interfaces that TUTTI_IFACE names, or else all that are up.
func examineInterfaces(values *settings.Values) (findings []finding) {
	names := values.Interfaces
	if len(names) == 0 {
		all, _ := net.Interfaces() // examineTCP reports a failure
		for _, i := range all {
			if i.Flags&net.FlagUp != 0 {
				names = append(names, i.Name)
			}
		}
	}
	for _, name := range names {
		addresses, err := socket.LocalAddresses([]string{name})
		detail := fmt.Sprint(addresses)
		if err != nil {
			detail = "it is missing or down, or has no usable address"
		}
		const remedy = "give it an address if peers should use it, or leave it out of TUTTI_IFACE"
		findings = append(findings, found(name, err == nil, remedy, detail))
	}
	return findings
}

func examineLimit(name string, resource int, least uint64, remedy string) finding {
	var limit unix.Rlimit
	_ = unix.Getrlimit(resource, &limit) // cannot fail
	if limit.Cur == unix.RLIM_INFINITY {
		return found(name, true, "", "unlimited")
	}
	return found(name, limit.Cur >= least, remedy, fmt.Sprint(limit.Cur))
}
