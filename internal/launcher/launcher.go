// Package launcher reads what schedulers and launchers tell a process of its job.
// Where launchers are nested, it finds the one that started the process, by following their variables up the process tree.
//
// The package keeps no state, and reads only the environment and /proc. Of tutti's packages, it imports only sys.
package launcher

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// Place is a process's place in a job.
type Place struct {
	Launcher   string
	Rank, Size int    // Size is -1 if the launcher does not say
	LocalRank  int    // the rank among those on this host, or -1 if the launcher does not say
	OneHost    bool   // all ranks are on this host
	Host       string // rank 0's host, if the launcher names it
	Job        string // tells the job from others, and is the same on all its hosts; it may be empty
	JobAtHost  string // Job without the name of rank 0's host, which ranks may spell differently
	Attempt    string // tells the job from others on this host, and from its own earlier attempts
	Unique     bool   // no other running job has this Job, or with OneHost this Job and Attempt on this host
}

// launcher describes the variables and processes of one kind of launcher.
type launcher struct {
	name                 string
	rank, size           string   // these and the following are names of variables
	markers              []string // one of these variables must be set too
	localRank, localSize string
	job, attempt         []string                  // their values make up Place.Job and Place.Attempt
	prefix               string                    // begins the variables that the launcher appends to those that it passes on
	daemons              []string                  // prefixes of the names of the processes that start its ranks
	finish               func(*Place, environment) // adds what is particular to the launcher
}

var (
	torchrun = &launcher{
		name: "torchrun", rank: "RANK", size: "WORLD_SIZE", markers: []string{"TORCHELASTIC_RUN_ID"},
		localRank: "LOCAL_RANK", localSize: "LOCAL_WORLD_SIZE",
		job: []string{"MASTER_PORT", "TORCHELASTIC_RUN_ID"}, attempt: []string{"TORCHELASTIC_RESTART_COUNT"},
		daemons: []string{"pt_elastic", "torchrun"}, finish: finishTorchrun,
	}
	// script stands for anything else that sets torchrun's variables. Unlike a launcher, it may replace itself with the rank.
	script = &launcher{
		name: "torchrun", rank: "RANK", size: "WORLD_SIZE", markers: []string{"LOCAL_RANK", "MASTER_ADDR", "WORLD_SIZE"},
		localRank: "LOCAL_RANK", localSize: "LOCAL_WORLD_SIZE",
		job: []string{"MASTER_PORT"}, finish: finishTorchrun,
		attempt: []string{"SLURM_JOB_ID"}, // since jobs that share a node often have the same port in their scripts
	}
	openMPI = &launcher{
		name: "Open MPI", rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE",
		localRank: "OMPI_COMM_WORLD_LOCAL_RANK", localSize: "OMPI_COMM_WORLD_LOCAL_SIZE",
		job: []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", openMPIKey},
		// These hold a port on which the job's daemon listens. Their names vary with the version of PMIx.
		attempt: []string{"PMIX_SERVER_URI2", "PMIX_SERVER_URI41"},
		prefix:  "OMPI_COMM_WORLD_", daemons: []string{"mpirun", "mpiexec", "orte", "prte"}, finish: finishOpenMPI,
	}
	mpich = &launcher{
		name: "MPICH", rank: "PMI_RANK", size: "PMI_SIZE", markers: []string{"MPI_LOCALNRANKS"},
		localRank: "MPI_LOCALRANKID", localSize: "MPI_LOCALNRANKS",
		prefix: "PMI_", daemons: hydraProxies, finish: finishMPICH,
	}
	slurm = &launcher{
		name: "Slurm", rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS",
		markers:   []string{"SLURM_STEP_NUM_TASKS"}, // a batch script has a rank too, but is no step
		localRank: "SLURM_LOCALID",
		job:       []string{"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
		prefix:    "SLURM_STEP_", daemons: []string{"slurmstepd"}, finish: finishSlurm,
	}
	kubernetes = &launcher{name: "Kubernetes", rank: "JOB_COMPLETION_INDEX", finish: func(*Place, environment) {}}
)

// environment returns a variable's value, without space around it.
type environment func(name string) string

// join returns the values of some variables as one text.
func (get environment) join(names ...string) (text string) {
	for _, name := range names {
		text += get(name) + "/"
	}
	return text
}

// isIn reports whether the launcher's variables are set.
func (l *launcher) isIn(get environment) bool {
	marked := l.markers == nil
	for _, marker := range l.markers {
		marked = marked || get(marker) != ""
	}
	return marked && get(l.rank) != ""
}

// read returns the place that the launcher's variables describe.
func (l *launcher) read(get environment) (_ *Place, err error) {
	number := func(name string) int {
		if name == "" || get(name) == "" {
			return -1
		}
		n, parseErr := strconv.ParseUint(get(name), 10, 31)
		if parseErr != nil {
			err = fmt.Errorf("%s's %s is %q: want a number", l.name, name, get(name))
		}
		return int(n)
	}
	p := &Place{
		Launcher: l.name, Rank: number(l.rank), Size: number(l.size),
		Job: get.join(l.job...), Attempt: get.join(l.attempt...),
	}
	p.JobAtHost = p.Job
	p.OneHost = p.Size > 0 && number(l.localSize) == p.Size
	p.LocalRank = -1
	if local, parseErr := strconv.Atoi(get(l.localRank)); parseErr == nil { // it is only a hint, and PyTorch programs set it to -1
		p.LocalRank = local
	}
	l.finish(p, get)
	return p, err
}

// finishTorchrun names the job by the address of its store, since the run ID is "none" by default.
func finishTorchrun(p *Place, get environment) {
	p.Host = strings.ToLower(strings.Trim(get("MASTER_ADDR"), "[]"))
	p.Job += p.Host
	p.Unique = get("MASTER_PORT") != "" && (p.Host != "" || p.OneHost)
	if IsLoopback(p.Host) {
		p.Job += sys.BootID() + sys.Namespace("net")
		p.OneHost = p.OneHost || p.Unique && get("LOCAL_WORLD_SIZE") == ""
	}
}

// openMPIKey holds a random number for each job, up to version 4. The job's other names come from a process ID.
const openMPIKey = "OMPI_MCA_orte_precondition_transports"

func finishOpenMPI(p *Place, get environment) { p.Unique = p.OneHost || get(openMPIKey) != "" }

func finishSlurm(p *Place, get environment) {
	p.Host = firstNode(get("SLURM_STEP_NODELIST"))
	p.OneHost = get("SLURM_STEP_NUM_NODES") == "1"
	p.Unique = true
}

var numberRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// firstNode returns the first of a list such as "rack[01-04,7]-n[1-2],spare".
func firstNode(list string) string {
	first, _, _ := strings.Cut(numberRange.ReplaceAllString(list, "$1"), ",")
	return first
}

// IsLoopback reports whether a host's name or address can only mean the host that uses it.
func IsLoopback(host string) bool {
	literal, _ := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || literal.IsLoopback()
}
