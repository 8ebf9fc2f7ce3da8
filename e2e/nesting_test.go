package e2e

import (
	"slices"
	"strings"
	"testing"
)

const (
	// inheritedAlone is what a shell has that once ran PyTorch as one process.
	inheritedAlone = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500"
	// pairByHand starts two ranks of $0 as a script for PyTorch would.
	pairByHand = `export WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500; RANK=0 "$0" a & RANK=1 "$0" a; wait`
)

func TestNestedWithSrunTheLauncherThatStartedARankCounts(t *testing.T) {
	t.Parallel()
	openMPI, mpich := strings.Join(openMPI(t), " "), strings.Join(mpich(t), " ")
	const unclear = "both torchrun's RANK=0 and WORLD_SIZE=1, and Slurm's"
	cases := []struct{ command, want string }{
		{`srun -n 1 sh -c '` + pairByHand + `' "$0"`, "aa"},
		{`salloc -n 2 sh -c 'for r in 0 1; do srun --overlap -n 1 -o rank.$r bash -c "export RANK=$r WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500; exec $0 a" & done; wait' "$0"`, "aa"},
		{inheritedAlone + ` srun -n 2 "$0" a`, "aa"},
		{`RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost srun -n 2 "$0" a`, "aa"},
		{`srun -n 2 sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 "$0" a; exit $?' "$0"`, "aa"},
		{openMPI + ` -n 1 srun -n 2 "$0" a`, "aa"},
		{mpich + ` -n 1 srun -n 2 "$0" a`, "aa"},
		{`srun -n 1 ` + openMPI + ` -n 3 "$0" a`, "aaa"},
		{`salloc -n 3 mpirun.mpich -n 3 "$0" a`, "aaa"},
		{`srun -n 2 env ` + inheritedAlone + ` "$0" a`, unclear},
		{`srun -n 2 bash -c 'export ` + inheritedAlone + `; exec "$0" a' "$0"`, unclear},
		{`srun -n 2 sh -c 'export ` + inheritedAlone + `; exec "$0" a' "$0"`, unclear},
		{`TUTTI_RENDEZVOUS=file://$PWD/group srun -n 2 env ` + inheritedAlone + ` "$1" -min 2 -pause 0`, "total 505000"},
		{`srun -n 3 "$2" bench --sizes 8 --duration 1ms`, "allreduce, 3 ranks"},
		{`srun -n 1 "$2" bench -n 3 --sizes 8 --duration 1ms`, "allreduce, 3 ranks"},
	}
	script := ""
	for _, c := range cases {
		script += "(" + c.command + ") || true; cat rank.* || true; rm -f rank.*; echo NEXT\n"
	}
	outputs := strings.Split(besideSlurm(t, script, built(t, "census"), built(t, "anywhere"), built(t, "tutti")), "NEXT\n")
	for i, c := range cases {
		t.Run("", func(t *testing.T) {
			t.Log(c.command)
			if strings.Trim(c.want, "a") == "" { // the letters of a job of census
				ranksOf(t, outputs[i], c.want)
			} else if !strings.Contains(outputs[i], c.want) {
				t.Errorf("want %q, got\n%s", c.want, outputs[i])
			}
		})
	}
}

func TestNestedWithMpirunTheLauncherThatStartedARankCounts(t *testing.T) {
	t.Parallel()
	for name, mpirun := range map[string]func(*testing.T) []string{"Open MPI": openMPI, "MPICH": mpich} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h, census := cabledHosts(t)[0], built(t, "census")
			ranksOf(t, h.start(slices.Concat(strings.Fields(inheritedAlone), mpirun(t), []string{"-n", "2", census, "a"})...).finish(), "aa")
			ranksOf(t, h.start(append(mpirun(t), "-n", "1", "sh", "-c", pairByHand, census)...).finish(), "aa")

			// The example kills one of its ranks, whose replacement has no rank but the outer launcher's.
			respawning := []string{"-n", "1", built(t, "tutti"), "run", "-n", "4", "--elastic", "--respawn", "--", built(t, "elastic")}
			h.start(append(mpirun(t), respawning...)...).says("y = 3.00x + 2.00", 4).finish()
		})
	}
}

func TestTorchrunAndMpirunRunInsideEachOther(t *testing.T) {
	t.Parallel()
	h, census := cabledHosts(t)[0], []string{built(t, "census"), "a"}
	agent := append(torchrun(t), "--master-addr=127.0.0.1")
	inside := h.start(slices.Concat(mpich(t), []string{"-n", "1"}, agent, []string{"--master-port=29501", "--nproc-per-node=2"}, census)...)
	outside := h.start(slices.Concat(agent, []string{"--master-port=29502"}, mpich(t), []string{"-n", "3"}, census)...)
	ranksOf(t, inside.finish(), "aa")
	ranksOf(t, outside.finish(), "aaa")
}

func TestBenchIsOneRankUnderEachLauncher(t *testing.T) {
	t.Parallel()
	for name, launch := range map[string]func(t *testing.T, ranks string) []string{
		"Open MPI": func(t *testing.T, ranks string) []string { return append(openMPI(t), "-n", ranks) },
		"MPICH":    func(t *testing.T, ranks string) []string { return append(mpich(t), "-n", ranks) },
		"torchrun": func(t *testing.T, ranks string) []string {
			return append(torchrun(t), "--master-addr=127.0.0.1", "--master-port=29500", "--nproc-per-node="+ranks)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h, bench := cabledHosts(t)[0], []string{built(t, "tutti"), "bench"}
			output := h.start(slices.Concat(launch(t, "3"), bench, []string{"--sizes=8", "--duration=1ms"})...).finish()
			if strings.Count(output, "# allreduce") != 1 || !strings.Contains(output, "3 ranks") {
				t.Errorf("got\n%s", output)
			}
			if name == "torchrun" { // which is slow to start, and differs in nothing more
				return
			}
			output = h.start(slices.Concat(launch(t, "2"), bench, []string{"transfer", "--blocks=8", "--duration=1ms"})...).finish()
			if strings.Count(output, "0 wrong") != 1 {
				t.Errorf("got\n%s", output)
			}
		})
	}
}
