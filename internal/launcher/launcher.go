// Package launcher reads what schedulers and launchers tell a process of its job.
package launcher

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Place is a process's place in a job.
type Place struct {
	Launcher   string
	Rank, Size int    // Size is -1 if the launcher does not say
	OneHost    bool   // all ranks are on this one
	Host       string // rank 0's, if the launcher names it
	Job        string // tells the job from others, and is the same on all its hosts; it may be empty
	Attempt    string // tells it from others on this host, and from its own earlier attempts
}

// launcher names the variables of one.
type launcher struct {
	name, rank, size string
	sign             string // another that must be set
	localSize, hosts string
	job, attempt     []string
}

// torchrun stands for all that set its variables.
func torchrun(sign string) launcher {
	return launcher{
		name: "torchrun", rank: "RANK", size: "WORLD_SIZE", sign: sign, localSize: "LOCAL_WORLD_SIZE",
		job: []string{"MASTER_PORT", "TORCHELASTIC_RUN_ID"}, attempt: []string{"TORCHELASTIC_RESTART_COUNT"},
	}
}

// launchers has the innermost first: torchrun runs under srun, and mpirun within a job of Slurm's.
var launchers = []launcher{
	torchrun("LOCAL_RANK"),
	{
		name: "Open MPI", rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE",
		job: []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"},
	},
	{name: "MPICH", rank: "PMI_RANK", size: "PMI_SIZE", sign: "MPI_LOCALNRANKS", localSize: "MPI_LOCALNRANKS"},
	{ // a batch script has a rank too, but is no step
		name: "Slurm", rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS", sign: "SLURM_STEP_NUM_TASKS", hosts: "SLURM_STEP_NUM_NODES",
		job: []string{"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
	},
	torchrun("MASTER_ADDR"), // as a shell may have inherited them
	{name: "Kubernetes", rank: "JOB_COMPLETION_INDEX"},
}

// Find returns the place that the environment describes, or nil.
func Find(getenv func(string) string) (*Place, error) {
	get := func(name string) string { return strings.TrimSpace(getenv(name)) }
	for _, l := range launchers {
		if get(l.rank) != "" && (l.sign == "" || get(l.sign) != "") {
			return l.read(get)
		}
	}
	return nil, nil
}

func (l launcher) read(get func(string) string) (_ *Place, err error) {
	number := func(name string) int {
		if name == "" || get(name) == "" {
			return -1
		}
		n, bad := strconv.ParseUint(get(name), 10, 31)
		if bad != nil {
			err = fmt.Errorf("%s's %s is %q: want a number", l.name, name, get(name))
		}
		return int(n)
	}
	join := func(names []string) (text string) {
		for _, name := range names {
			text += get(name) + "/"
		}
		return text
	}
	p := &Place{Launcher: l.name, Rank: number(l.rank), Size: number(l.size), Job: join(l.job), Attempt: join(l.attempt)}
	p.OneHost = p.Size > 0 && number(l.localSize) == p.Size || number(l.hosts) == 1
	switch l.name {
	case "torchrun":
		p.Host = strings.Trim(get("MASTER_ADDR"), "[]")
	case "Slurm":
		p.Host = firstNode(get("SLURM_STEP_NODELIST"))
	case "MPICH": // it names no job, but each has a proxy of its own on a host
		p.Attempt = strconv.Itoa(proxyOf(get("PMI_FD")))
	}
	return p, err
}

var numberRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// firstNode returns the first of a list such as "rack[01-04,7]-n[1-2],spare".
func firstNode(list string) string {
	first, _, _ := strings.Cut(numberRange.ReplaceAllString(list, "$1"), ",")
	return first
}

// proxyOf returns the process at the other end of a descriptor, which is not the parent if a script lies between.
func proxyOf(descriptor string) int {
	if fd, err := strconv.Atoi(descriptor); err == nil {
		if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && peer.Pid > 0 {
			return int(peer.Pid)
		}
	}
	return os.Getppid()
}
