package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
)

// Each peer needs an environment of its own, since both MPIs are libmpi.
type environment struct{ name, pkg, proof string }

var (
	collectivePeers = []environment{
		{"openmpi", "openmpi=5.0", "bin/mpirun"},
		{"mpich", "mpich=5.0", "bin/mpiexec"},
		pytorchPeer,
	}
	pytorchPeer  = environment{"gloo", "pytorch-cpu", "bin/torchrun"}
	transferPeer = environment{"ucx", "ucx", "bin/ucx_perftest"}
)

func cached(parts ...string) string { return filepath.Join(append([]string{*cache}, parts...)...) }

func pythonWithTorch() string { return cmp.Or(*ownPython, cached("gloo/bin/python")) }

// install gets the peers that the works need, once, and builds every contender's program afresh.
func install(works []work) error {
	if err := need("micromamba", "gcc", "ip"); err != nil {
		return err
	}
	done := make(map[string]bool)
	for _, w := range works {
		kind := w.Collective
		if installers[kind] == nil {
			kind = ""
		}
		if !done[kind] {
			if err := installers[kind](); err != nil {
				return err
			}
		}
		done[kind] = true
	}
	return command("go", "build", "-C", "..", "-o", cached("tutti"), "./cmd/tutti")
}

func need(tools ...string) error {
	for _, tool := range tools {
		if _, err := exec.LookPath(tool); err != nil {
			return fmt.Errorf("install %s first: %w", tool, err)
		}
	}
	return nil
}

// installers has one for each work that needs its own, and under "" that of all others.
var installers = map[string]func() error{
	"": installForCollectives, "torch": installForPython, "ddp": installForPython, "redo": installForPython,
	"transfer": func() error {
		return errors.Join(transferPeer.install(), command("go", "build", "-o", cached("blocks"), "./blocks"))
	},
	"memory":    buildLimits,
	"bare":      installBare,
	"quantized": func() error { return need("nsenter", "tc") },
	"shaped":    func() error { return errors.Join(need("nsenter", "tc"), buildLimits()) },
	"delayed": func() error {
		return errors.Join(need("nsenter", "tc", "wirefilter", "dpipe", "vde_plug"), buildLimits())
	},
	"launch": func() error { return errors.Join(installForCollectives(), buildLimits()) },
	"c": func() error {
		lib := cached("c", "lib")
		return errors.Join(command("make", "-sC", "..", "lib", "BUILD="+cached("c")),
			command("gcc", "-O2", "-Wall", "-o", cached("c-bench"), "peers/tutti.c",
				"-I"+cached("c", "include"), "-L"+lib, "-Wl,-rpath,"+lib, "-ltutti"))
	},
}

var buildLimits = sync.OnceValue(func() error { return command("go", "build", "-o", cached("limits"), "./limits") })

var installForPython = sync.OnceValue(func() error {
	if *ownPython == "" {
		if err := pytorchPeer.install(); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(cached("python")); err != nil {
		return err
	}
	return command(pythonWithTorch(), "-m", "pip", "install", "--quiet", "--target", cached("python"), "..")
})

func (e environment) install() error {
	if _, err := os.Stat(cached(e.name, e.proof)); err == nil {
		return nil
	}
	return command("micromamba", "create", "--yes", "--quiet", "--prefix", cached(e.name),
		"--override-channels", "--channel", "conda-forge", e.pkg)
}

func installForCollectives() error {
	for _, e := range collectivePeers {
		if err := e.install(); err != nil {
			return err
		}
	}
	for _, p := range []struct{ name, source, mpi string }{
		{"openmpi-bench", "peers/mpi.c", "openmpi"}, {"mpich-bench", "peers/mpi.c", "mpich"},
		{"ulfm", "peers/ulfm.c", "openmpi"}, {"openmpi-launch", "peers/launch.c", "openmpi"},
	} {
		lib := cached(p.mpi, "lib")
		if err := command("gcc", "-O2", "-Wall", "-o", cached(p.name), p.source, "-I"+cached(p.mpi, "include"),
			"-L"+lib, "-Wl,-rpath,"+lib, "-lmpi", "-Wl,--allow-shlib-undefined"); err != nil {
			return err
		}
	}
	return errors.Join(installBare(), command("go", "build", "-o", cached("recovery"), "./recovery"))
}

// isolate runs this command again in a network namespace of its own, which no traffic can leave.
func isolate() error {
	cmd := exec.Command("/proc/self/exe", append([]string{"-isolated"}, os.Args[1:]...)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return cmd.Run()
}

// device is there because Open MPI will not use loopback. Traffic to its own address still goes that way.
const device = "bench0"

func makeNetwork() error {
	if links, err := exec.Command("ip", "-oneline", "link", "show", "up").Output(); err != nil || len(links) > 0 {
		return errors.Join(errors.New("-isolated needs a new network namespace"), err)
	}
	for _, step := range []string{
		"link set lo up",
		"link add " + device + " type veth peer name bench1",
		"address add 192.0.2.1/24 dev " + device,
		"link set bench1 up",
		"link set " + device + " up",
	} {
		if err := command("ip", strings.Fields(step)...); err != nil {
			return err
		}
	}
	return nil
}
