package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// us is the name of tutti's own contender.
const us = "tutti"

// fake is PyTorch's back end that does nothing, so its time is what PyTorch itself takes for a call. It is not a peer.
const fake = "fake"

// contender is a program that times all sizes of some work, and prints them as "tutti bench --json" does.
type contender struct {
	name        string
	environment []string
	command     []string
}

type result struct {
	Bytes        int
	Microseconds float64
	Wrong        int
}

// contenders lists the programs that take part in some work. Each peer gets the best settings known for it, and tutti
// runs with its defaults.
func contenders(w work, hosts *cluster) []contender {
	switch {
	case w == memoryWork || w == shapedWork || w == delayedWork || w == quantizedWork:
		return limitContenders(w, hosts)
	case w == bareWork:
		return bareContenders()
	case w.Collective == "transfer":
		return transferContenders(w.Transport)
	case w.Transport == twoHosts:
		return recoveryBetweenHosts(w, hosts)
	}
	switch w.Collective {
	case "torch":
		w.Collective = "allreduce"
		return []contender{w.pyTorch(us), w.pyTorch("Gloo"), w.pyTorch(fake)}
	case "ddp":
		return []contender{w.pyTorch(us), w.pyTorch("Gloo")}
	case "launch":
		return launchContenders(w)
	case "redo":
		redo := w.tuttiRun(us, "--elastic", pythonWithTorch(), "peers/redo.py", cached("killed-at"))
		redo.environment = w.pythonEnvironment()
		return []contender{redo}
	case "grow": // which no peer can do
		return []contender{w.tuttiRun(us, "--elastic", cached("recovery"), "grow", cached("killed-at"))}
	case "recover":
		return []contender{
			w.tuttiRun(us, "--elastic", cached("recovery"), "recover", cached("killed-at")),
			w.openMPI("Open MPI ULFM", "--with-ft ulfm "+w.btlFlags(), cached("ulfm"), cached("killed-at")),
		}
	case "shareable", "rewritten":
		return shareableContenders(w)
	case "c":
		w.Collective = "allreduce"
		return []contender{w.tuttiBench(), w.tuttiRun("through C", cached("c-bench"), *sizeList, fmt.Sprint(duration.Seconds()))}
	default:
		return collectiveContenders(w)
	}
}

func collectiveContenders(w work) []contender {
	program := append([]string{cached("openmpi-bench")}, w.arguments()...)
	if w.Transport == "shm" {
		return []contender{
			w.tuttiBench(),
			w.openMPI("Open MPI", "--mca btl self,sm", program...),
			w.openMPI("Open MPI coll/sm", "--mca btl self,sm --mca coll_sm_priority 100", program...),
			w.mpich("MPICH"),
			w.pyTorch("Gloo"), // which has only TCP, and uses that here too
		}
	}
	return []contender{
		w.tuttiBench(),
		w.openMPI("Open MPI", "--mca btl self,tcp --mca btl_tcp_if_include "+device, program...),
		w.mpich("MPICH ucx", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ucx", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"),
		w.mpich("MPICH ofi", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"),
		w.pyTorch("Gloo"),
	}
}

// shareableContenders gives tutti shareable memory. The peers keep ordinary memory, since none of them has collectives that gain
// from another kind. Gloo is left out where the inputs are rewritten: it works in place, and is never the fastest.
func shareableContenders(w work) []contender {
	rewrites := w.Collective == "rewritten"
	w.Collective = "allreduce"
	list := collectiveContenders(w)
	list[0].command = append(list[0].command, "--shareable")
	if !rewrites && w.Ranks == 2 {
		list = append(list, bareContender("--shareable"))
	}
	if rewrites {
		list = slices.DeleteFunc(list, func(c contender) bool { return c.name == "Gloo" })
		for i := range list {
			list[i].command = append(list[i].command, "--rewrite")
		}
	}
	return list
}

func launchContenders(w work) []contender {
	program := cached("openmpi-launch")
	// These flags spare Open MPI the components that it would not choose, and then the wait for addresses.
	// async_mpi_init would spare it a barrier too, but ranks then crash at times in MPI_Init.
	lean := w.btlFlags() + " --mca coll basic,tuned,libnbc --mca osc sm --mca accelerator null"
	return []contender{
		w.tuttiRun(us, cached("limits"), "launch"),
		w.openMPI("Open MPI", w.btlFlags(), program),
		w.openMPI("Open MPI, few components", lean, program),
		w.openMPI("Open MPI, few components, async modex", lean+" --mca pmix_base_async_modex 1", program),
	}
}

func (w work) ranks() string        { return strconv.Itoa(w.Ranks) }
func (w work) oversubscribed() bool { return w.Ranks > runtime.NumCPU() }

// arguments returns the arguments that the peers' benchmark programs take.
func (w work) arguments() []string {
	return []string{w.Collective, *sizeList, fmt.Sprint(duration.Seconds())}
}

func (w work) tuttiBench() contender {
	return contender{name: us, command: []string{
		cached("tutti"), "bench", w.Collective, "-n", w.ranks(), "--transport", w.Transport,
		"--sizes", *sizeList, "--duration", duration.String(), "--json",
	}}
}

// tuttiRun runs a program under "tutti run". The arguments may begin with more of that command's flags.
func (w work) tuttiRun(name string, arguments ...string) contender {
	command := append([]string{cached("tutti"), "run", "-n", w.ranks()}, arguments...)
	return contender{name, []string{"TUTTI_TRANSPORT=" + w.Transport}, command}
}

func (w work) openMPI(name, flags string, program ...string) contender {
	flags += " --allow-run-as-root --mca pml ob1 -n " + w.ranks() + " --host localhost:" + w.ranks()
	if w.oversubscribed() {
		flags += " --bind-to none --mca mpi_yield_when_idle 1"
	}
	return contender{name: name, command: slices.Concat([]string{cached("openmpi/bin/mpirun")}, strings.Fields(flags), program)}
}

// btlFlags returns the flags that keep Open MPI to the work's transport.
func (w work) btlFlags() string {
	return "--mca btl_tcp_if_include " + device + " --mca btl self," + strings.Replace(w.Transport, "shm", "sm", 1)
}

func (w work) mpich(name string, environment ...string) contender {
	binding := "core"
	if w.oversubscribed() {
		binding = "none"
		// Otherwise MPICH spins out its time slice, and a small call takes 20 ms.
		environment = append(environment, "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1")
	}
	launch := []string{
		cached("mpich/bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo",
		"-bind-to", binding, "-n", w.ranks(), cached("mpich-bench"),
	}
	return contender{name, environment, append(launch, w.arguments()...)}
}

// pyTorch runs the work through the PyTorch back end of that name.
func (w work) pyTorch(name string) contender {
	command := []string{pythonWithTorch(), "peers/pytorch.py", strings.ToLower(name), w.ranks()}
	return contender{name, w.pythonEnvironment(), append(command, w.arguments()...)}
}

func (w work) pythonEnvironment() []string {
	return []string{
		"GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "TUTTI_TRANSPORT=" + w.Transport,
		"OMP_NUM_THREADS=1", "PYTHONPATH=" + cached("python"),
	}
}

// run gives the contender one turn, and returns its times.
func (c contender) run() ([]result, error) {
	ctx, cancel := context.WithTimeout(context.Background(), *turnLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, c.command[0], c.command[1:]...)
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_") })
	cmd.Env = slices.Concat(inherited, c.environment)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // so that a launcher takes its ranks along
	cmd.WaitDelay = 10 * time.Second
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	cmd.Env = append(cmd.Env, fmt.Sprint("LAUNCHED_AT=", time.Now().UnixNano()))
	output, err := cmd.Output()
	// A full report will do, since a launcher may fail for the rank that was killed on purpose.
	var report struct {
		Results []result
		Rate    float64 `json:"bytes_per_second"`
		Wrong   int
	}
	start := max(bytes.Index(output, []byte(`{"`)), 0)
	if decodeErr := json.NewDecoder(bytes.NewReader(output[start:])).Decode(&report); decodeErr != nil {
		return nil, fmt.Errorf("%w\n%s%s", errors.Join(err, decodeErr), output, stderr.Bytes())
	}
	if report.Rate > 0 {
		return []result{{transferBytes, transferBytes / report.Rate * 1e6, report.Wrong}}, nil
	}
	return report.Results, nil
}
