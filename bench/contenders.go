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

// contenders gives each peer the best settings known for it. tutti runs with its defaults.
func contenders(w work, hosts *cluster) []contender {
	if w == memoryWork || w == shapedWork || w == delayedWork {
		return limitContenders(w, hosts)
	}
	if w.Collective == "transfer" {
		return transferContenders(w.Transport)
	}
	if w.Transport == twoHosts {
		return recoveryBetweenHosts(w, hosts)
	}
	ranks := strconv.Itoa(w.Ranks)
	task := []string{w.Collective, *sizeList, fmt.Sprint(duration.Seconds())}
	program := append([]string{cached("openmpi-bench")}, task...)
	crowded := w.Ranks > runtime.NumCPU()

	openMPI := func(name, flags string) contender {
		if flags += " --allow-run-as-root --mca pml ob1 -n " + ranks + " --host localhost:" + ranks; crowded {
			flags += " --bind-to none --mca mpi_yield_when_idle 1"
		}
		return contender{name: name, command: slices.Concat([]string{cached("openmpi/bin/mpirun")}, strings.Fields(flags), program)}
	}
	mpich := func(name string, environment ...string) contender {
		binding := "core"
		if crowded {
			binding = "none"
			// Otherwise it spins out its time slice, and a small call takes 20 ms.
			environment = append(environment, "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=1")
		}
		launch := []string{cached("mpich/bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-bind-to", binding, "-n", ranks, cached("mpich-bench")}
		return contender{name, environment, append(launch, task...)}
	}
	python := []string{"GLOO_SOCKET_IFNAME=lo", "TUTTI_IFACE=lo", "TUTTI_TRANSPORT=" + w.Transport, "OMP_NUM_THREADS=1", "PYTHONPATH=" + cached("python")}
	pytorch := func(name string) contender {
		return contender{name, python, slices.Concat([]string{pythonWithTorch(), "peers/pytorch.py", strings.ToLower(name), ranks}, task)}
	}
	switch w.Collective {
	case "torch":
		task[0] = "allreduce"
		return []contender{pytorch(us), pytorch("Gloo"), pytorch(fake)}
	case "ddp":
		return []contender{pytorch(us), pytorch("Gloo")}
	case "launch":
		program = []string{cached("openmpi-launch")}
		btl := "--mca btl_tcp_if_include " + device + " --mca btl self," + strings.Replace(w.Transport, "shm", "sm", 1)
		// These spare it components that it would not choose, and the wait for addresses.
		// async_mpi_init would spare it a barrier too, but ranks then crash at times in MPI_Init.
		lean := btl + " --mca coll basic,tuned,libnbc --mca osc sm --mca accelerator null"
		return []contender{
			{us, []string{"TUTTI_TRANSPORT=" + w.Transport}, []string{cached("tutti"), "run", "-n", ranks, cached("limits"), "launch"}},
			openMPI("Open MPI", btl), openMPI("Open MPI, few components", lean),
			openMPI("Open MPI, few components, async modex", lean+" --mca pmix_base_async_modex 1"),
		}
	case "redo":
		return []contender{{us, python, []string{cached("tutti"), "run", "--elastic", "-n", ranks, pythonWithTorch(), "peers/redo.py", cached("killed-at")}}}
	}
	if w.Collective == "recover" || w.Collective == "grow" {
		program = []string{cached("ulfm"), cached("killed-at")}
		list := []contender{
			{us, []string{"TUTTI_TRANSPORT=" + w.Transport}, []string{cached("tutti"), "run", "--elastic", "-n", ranks, cached("recovery"), w.Collective, cached("killed-at")}},
			openMPI("Open MPI ULFM", "--with-ft ulfm --mca btl_tcp_if_include "+device+" --mca btl self,"+strings.Replace(w.Transport, "shm", "sm", 1)),
		}
		if w.Collective == "grow" {
			return list[:1] // no peer can
		}
		return list
	}
	list := []contender{{name: us, command: []string{
		cached("tutti"), "bench", w.Collective, "-n", ranks, "--transport", w.Transport, "--sizes", *sizeList, "--duration", duration.String(), "--json",
	}}}
	if w.Collective == "c" {
		list[0].command[2] = "allreduce"
		return append(list, contender{"through C", []string{"TUTTI_TRANSPORT=" + w.Transport}, append([]string{cached("tutti"), "run", "-n", ranks, cached("c-bench")}, task[1:]...)})
	}
	if w.Transport == "shm" {
		list = append(list,
			openMPI("Open MPI", "--mca btl self,sm"),
			openMPI("Open MPI coll/sm", "--mca btl self,sm --mca coll_sm_priority 100"),
			mpich("MPICH"))
	} else {
		list = append(list,
			openMPI("Open MPI", "--mca btl self,tcp --mca btl_tcp_if_include "+device),
			mpich("MPICH ucx", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ucx", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"),
			mpich("MPICH ofi", "MPIR_CVAR_NOLOCAL=1", "MPIR_CVAR_CH4_NETMOD=ofi", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"))
	}
	// Gloo has only TCP, and races with it in both cases.
	return append(list, pytorch("Gloo"))
}

func (c contender) run() ([]result, error) {
	ctx, cancel := context.WithTimeout(context.Background(), *turnLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, c.command[0], c.command[1:]...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "TUTTI_") }), c.environment...)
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
	if bad := json.NewDecoder(bytes.NewReader(output[max(bytes.Index(output, []byte(`{"`)), 0):])).Decode(&report); bad != nil {
		return nil, fmt.Errorf("%w\n%s%s", errors.Join(err, bad), output, stderr.Bytes())
	}
	if report.Rate > 0 {
		return []result{{transferBytes, transferBytes / report.Rate * 1e6, report.Wrong}}, nil
	}
	return report.Results, nil
}
