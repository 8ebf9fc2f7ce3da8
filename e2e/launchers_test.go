package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// counted checks that some processes of the example were one group from the start, and got the right total.
func counted(t *testing.T, output string, ranks int) {
	t.Helper()
	if strings.Count(output, fmt.Sprint(ranks, " members at step 0\n")) != ranks || strings.Count(output, "total 505000\n") != ranks {
		t.Errorf("got\n%s", output)
	}
}

func torchrun(t *testing.T) []string {
	python := os.Getenv("PYTHON_WITH_TORCH")
	if python == "" {
		need.Skip(t, "PYTHON_WITH_TORCH, a Python with PyTorch")
	}
	return []string{python, "-m", "torch.distributed.run", "--no-python"}
}

func openMPI(t *testing.T) []string {
	need.Program(t, "mpirun.openmpi")
	return []string{"env", "TMPDIR=" + t.TempDir(), "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"}
}

func mpich(t *testing.T) []string {
	need.Program(t, "mpirun.mpich")
	return []string{"mpirun.mpich", "-launcher", "fork", "-hosts", "127.0.0.1"}
}

func TestTwoJobsOfEachLauncherNeedNoSettings(t *testing.T) {
	for name, launch := range map[string]func(*testing.T) []string{
		"Open MPI": func(t *testing.T) []string { return append(openMPI(t), "-n", "3") },
		"MPICH":    func(t *testing.T) []string { return append(mpich(t), "-n", "3", "sh", "-c", `"$0"; exit $?`) },
		"torchrun": func(t *testing.T) []string {
			return append(torchrun(t), "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=127.0.0.1", "--nproc-per-node=3")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// Each job gets a command of its own, since two of Open MPI's would race to make one session directory.
			first, second := append(launch(t), built(t, "anywhere")), append(launch(t), built(t, "anywhere"))
			h := cabledHosts(t)[0]
			for _, job := range []*program{h.start(first...), h.start(second...)} {
				counted(t, job.finish(), 3)
			}
		})
	}
}

// besideSlurm runs a shell script that has a Slurm cluster of one node, and returns its output.
func besideSlurm(t *testing.T, script string, arguments ...string) string {
	t.Helper()
	for _, name := range []string{"slurmctld", "slurmd", "srun", "munged"} {
		need.Program(t, name)
	}
	here, _ := os.Getwd()
	cluster := []string{"unshare", "--pid", "--uts", "--mount-proc", "--kill-child", "bash", here + "/testdata/slurm.sh"}
	// Each rank writes to a file, since srun can lose the connection that carries its output ("io_init_msg_unpack").
	script = "export SLURM_STDOUTMODE=$PWD/rank.%t\n" + script
	return cabledHosts(t)[0].start(slices.Concat(cluster, []string{"sh", "-ec", script}, arguments)...).finish()
}

func TestUnderSlurm(t *testing.T) {
	t.Parallel()
	here, _ := os.Getwd()
	output := besideSlurm(t, `srun -n 3 "$0"; cat rank.*; rm rank.*; echo batch
		sbatch --wait --nodes=1 --ntasks-per-node=4 --output=out "$1" "$0"; cat out rank.*`, built(t, "anywhere"), here+"/../deploy/job.sbatch")
	step, batch, _ := strings.Cut(output, "batch\n")
	counted(t, step, 3)
	counted(t, batch, 4)
}

func TestOnTwoHostsTorchrunNeedsOnlyASecret(t *testing.T) {
	t.Parallel()
	var nodes []*program
	for i, h := range cabledHosts(t) {
		nodes = append(nodes, h.start(slices.Concat([]string{"TUTTI_SECRET=a secret"}, torchrun(t),
			[]string{"--nnodes=2", fmt.Sprint("--node-rank=", i), "--master-addr=192.0.2.1", "--nproc-per-node=2", built(t, "anywhere")})...))
	}
	counted(t, nodes[0].finish()+nodes[1].finish(), 4)
}

func TestInstallingFromAGitURLAndImportingTheRoot(t *testing.T) {
	t.Parallel()
	built(t, "tutti") // so that the module cache has all that it needs
	const module = "github.com/tutti-ccl/tutti"
	output := start(t, "CGO_ENABLED=0", "GOFLAGS=-mod=mod -trimpath", "GOPRIVATE="+module, "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+need.Snapshot(t, "..")+".insteadOf",
		"GIT_CONFIG_VALUE_0=https://"+module, "GIT_ALLOW_PROTOCOL=file", "sh", "-ec", `
		export GOPROXY=file://$(go env GOMODCACHE)/cache/download GONOSUMDB=* GOMODCACHE=$PWD/modules GOBIN=$PWD GOFLAGS="$GOFLAGS -modcacherw"
		go install $0/cmd/tutti@HEAD
		./tutti demo >/dev/null
		mkdir user && cd user && go mod init user
		printf 'package main\nimport "%s"\nfunc main() { print(len(tutti.ID{}), " bytes"); _, _ = tutti.InitFromEnv(nil) }' $0 >main.go
		go get $0@HEAD && go build && ./user && go version -m user && ! ldd user`, module).finish()
	if !strings.Contains(output, "128 bytes") || !strings.Contains(output, "not a dynamic executable") || strings.Contains(output, "dep\tgo.etcd.io") {
		t.Errorf("got\n%s", output)
	}
}
