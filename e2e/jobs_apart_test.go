package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// ranksOf checks that an output has each rank of a job of census once, and that they met the ranks with these letters.
func ranksOf(t *testing.T, output, letters string) {
	t.Helper()
	for rank := range len(letters) {
		if strings.Count(output, fmt.Sprintf("rank %d of %s\n", rank, letters)) != 1 {
			t.Errorf("want rank %d of %s, got\n%s", rank, letters, output)
		}
	}
}

// refused checks that a program fails with some words.
func (p *program) refused(words string) {
	p.t.Helper()
	if p.ended() == nil || !strings.Contains(p.String(), words) {
		p.t.Errorf("want a failure with %q, got\n%s", words, p)
	}
}

// crossed returns the commands for the ranks of two jobs, a and b, of two ranks each. Rank 0 of a and rank 1 of b
// come first, which mixes the jobs unless something tells them apart. The variable holds a process's rank.
func crossed(t *testing.T, variable string) (commands [2][]string) {
	script := `if [ $` + variable + ` = $2 ]; then touch "$3/$1"; else
		for _ in $(seq 600); do [ -e "$3/a" -a -e "$3/b" ] && break; sleep 0.1; done; sleep 0.5
	fi; exec ` + built(t, "census") + ` $1`
	marks := t.TempDir()
	path := filepath.Join(marks, "rank.sh") // since a remote shell would split a script that is an argument
	must(t, os.WriteFile(path, []byte(script), 0o600))
	for early, letter := range []string{"a", "b"} {
		commands[early] = []string{"sh", path, letter, fmt.Sprint(early), marks}
	}
	return commands
}

// stayApart starts the two crossed jobs, each as some programs, and checks that each has only its own ranks.
func stayApart(t *testing.T, variable string, launch func(job int, rank []string) []*program) {
	t.Helper()
	var jobs [2][]*program
	for job, rank := range crossed(t, variable) {
		jobs[job] = launch(job, rank)
	}
	for job, letters := range []string{"aa", "bb"} {
		output := ""
		for _, p := range jobs[job] {
			output += p.finish()
		}
		ranksOf(t, output, letters)
	}
}

func ownPIDs() []string { return []string{"unshare", "--pid", "--mount-proc", "--kill-child"} }

func TestJobsOfMpirunInPIDNamespacesStayApart(t *testing.T) {
	t.Parallel()
	for variable, mpirun := range map[string]func(*testing.T) []string{"OMPI_COMM_WORLD_RANK": openMPI, "PMI_RANK": mpich} {
		t.Run(variable, func(t *testing.T) {
			t.Parallel()
			h := cabledHosts(t)[0]
			stayApart(t, variable, func(_ int, rank []string) []*program {
				return []*program{h.start(slices.Concat(ownPIDs(), mpirun(t), []string{"-n", "2"}, rank)...)}
			})
		})
	}
}

func TestRanksThatCannotSeeTheirMpirunNeedAName(t *testing.T) {
	t.Parallel()
	h, job := cabledHosts(t)[0], slices.Concat(mpich(t), []string{"-n", "2"}, ownPIDs(), []string{built(t, "census"), "a"})
	h.start(job...).refused("set TUTTI_JOB")
	ranksOf(t, h.start(append([]string{"TUTTI_JOB=a"}, job...)...).finish(), "aa")
}

func TestJobsOfMpirunOnTwoHostsShareADirectory(t *testing.T) {
	t.Parallel()
	rsh, err := filepath.Abs("testdata/rsh.sh")
	must(t, err)
	const both = "192.0.2.1,192.0.2.2"
	for variable, mpirun := range map[string]func(*testing.T) []string{
		"OMPI_COMM_WORLD_RANK": func(t *testing.T) []string {
			return append(openMPI(t), "--mca", "plm_rsh_agent", rsh, "-x", "TUTTI_RENDEZVOUS", "-H", both)
		},
		"PMI_RANK": func(t *testing.T) []string {
			need.Program(t, "mpirun.mpich")
			return []string{"mpirun.mpich", "-launcher", "rsh", "-launcher-exec", rsh, "-localhost", "192.0.2.1", "-hosts", both}
		},
	} {
		t.Run(variable, func(t *testing.T) {
			t.Parallel()
			hosts := cabledHosts(t)
			settings := []string{"REMOTE_PID=" + hosts[1].pid, "TUTTI_RENDEZVOUS=file://" + t.TempDir()}
			stayApart(t, variable, func(_ int, rank []string) []*program {
				return []*program{hosts[0].start(slices.Concat(settings, mpirun(t), []string{"-n", "2"}, rank)...)}
			})
		})
	}
}

func TestJobsOfTorchrunWithOneRunIDShareADirectory(t *testing.T) {
	t.Parallel()
	directory := "TUTTI_RENDEZVOUS=file://" + t.TempDir()
	hosts := cabledHosts(t)
	stayApart(t, "RANK", func(job int, rank []string) (nodes []*program) {
		for node := range 2 {
			flags := []string{"--nnodes=2", fmt.Sprint("--node-rank=", node), fmt.Sprint("--master-addr=192.0.2.", 1+job)}
			nodes = append(nodes, hosts[(job+node)%2].start(slices.Concat([]string{directory}, torchrun(t), flags, rank)...))
		}
		return nodes
	})
}

func TestIndexedJobsInADirectoryNeedAName(t *testing.T) {
	t.Parallel()
	for _, secret := range []string{"", "one that many jobs have"} {
		start(t, "JOB_COMPLETION_INDEX=1", "TUTTI_SIZE=2", "TUTTI_SECRET="+secret, "TUTTI_RENDEZVOUS=file://"+t.TempDir(), built(t, "census"), "a").refused("set TUTTI_JOB")
	}
}

func TestEveryRendezvousKeepsJobsApart(t *testing.T) {
	t.Parallel()
	const oneHost = "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
	// In these, # stands for the rank and % for the job.
	for name, settings := range map[string]string{
		"a directory, by name":      "JOB_COMPLETION_INDEX=# TUTTI_SIZE=2 TUTTI_JOB=% TUTTI_RENDEZVOUS=file://" + t.TempDir(),
		"a local socket, by name":   oneHost + "TUTTI_JOB=%",
		"a local socket, by secret": oneHost + "TUTTI_SECRET=%",
		"loopback, by name":         "TUTTI_RANK=# TUTTI_SIZE=2 TUTTI_JOB=% TUTTI_RENDEZVOUS=localhost:7000",
		"a script, by Slurm's job":  "RANK=# WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500 SLURM_JOB_ID=%",
		"a named host, by name":     "RANK=# WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 TUTTI_SECRET=s TUTTI_JOB=%",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := cabledHosts(t)[0]
			stayApart(t, "TURN", func(job int, command []string) (ranks []*program) {
				for rank := range 2 {
					own := strings.NewReplacer("=#", fmt.Sprint("=", rank), "=%", fmt.Sprint("=job", job)).Replace("TURN=# " + settings)
					ranks = append(ranks, h.start(append(strings.Fields(own), command...)...))
				}
				return ranks
			})
		})
	}
}

func TestAnAddressTakesOnlyTheRanksOfItsJob(t *testing.T) {
	t.Parallel()
	h := cabledHosts(t)[0]
	commands := crossed(t, "TUTTI_RANK")
	rank := func(job, number int) *program {
		settings := fmt.Sprintf("TUTTI_RANK=%d TUTTI_JOB=job%d TUTTI_SIZE=2 TUTTI_SECRET=s TUTTI_RENDEZVOUS=192.0.2.1:7000", number, job)
		return h.start(append(strings.Fields(settings), commands[job]...)...)
	}
	first, stranger := rank(0, 0), rank(1, 1)
	ranksOf(t, rank(0, 1).finish()+first.finish(), "aa")
	ranksOf(t, rank(1, 0).finish()+stranger.finish(), "bb")
}

func TestASecondRankZeroDoesNotTakeTheNextPort(t *testing.T) {
	t.Parallel()
	need.Program(t, "ss")
	h := cabledHosts(t)[0]
	rank := func(number string) *program {
		return h.start("RANK="+number, "WORLD_SIZE=2", "MASTER_ADDR=192.0.2.1", "MASTER_PORT=29500", "TUTTI_SECRET=s", built(t, "census"), "a")
	}
	first := rank("0")
	eventually(t, func() bool { return h.start("ss", "-Hltn", "src", "192.0.2.1").finish() != "" }, "rank 0 does not listen")
	rank("0").refused("another rank 0")
	ranksOf(t, rank("1").finish()+first.finish(), "aa")
}

func TestLocalhostInCapitalsIsLoopback(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	for _, secret := range []string{"", "s"} {
		var ranks []*program
		for rank, host := range []string{"LOCALHOST", "localhost"} {
			ranks = append(ranks, h.start(fmt.Sprint("TUTTI_RANK=", rank), "TUTTI_SIZE=2", "TUTTI_SECRET="+secret, "TUTTI_RENDEZVOUS="+host+":7000", built(t, "census"), "a"))
		}
		ranksOf(t, ranks[0].finish()+ranks[1].finish(), "aa")
	}
}

func TestARankWithoutDescriptorsDoesNotWaitForTheRendezvous(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	var ranks []*program
	for _, settings := range []string{
		"TUTTI_RENDEZVOUS=localhost:7000",
		"TUTTI_RENDEZVOUS=127.0.0.1:7000 TUTTI_SECRET=s",
		"TUTTI_RENDEZVOUS=nowhere.invalid:7000 TUTTI_SECRET=s",
		"TUTTI_RENDEZVOUS=file://" + t.TempDir(),
		"TUTTI_RENDEZVOUS=etcd://127.0.0.1:2379/job TUTTI_SECRET=s",
	} {
		ranks = append(ranks, h.start(append(strings.Fields("TUTTI_JOB=a TUTTI_SIZE=2 TUTTI_RANK=1 "+settings), built(t, "census"), "a", "starved")...))
	}
	for _, p := range ranks {
		p.refused("ulimit -n")
		if strings.Contains(p.String(), "while waiting for rank") {
			t.Errorf("it waited until its deadline: %s", p)
		}
	}
}
