package launcher

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrUnclear reports that two launchers' variables disagree, and that either may have started this process.
var ErrUnclear = errors.New("it is unclear which launcher started this process")

// Find returns the place that the environment describes, or nil.
func Find(getenv func(string) string) (*Place, error) { return find(getenv, ancestry) }

func find(getenv func(string) string, ancestry func() []process) (*Place, error) {
	get := environment(func(name string) string { return strings.TrimSpace(getenv(name)) })
	present := slices.DeleteFunc([]*launcher{torchrun, openMPI, mpich, slurm}, func(l *launcher) bool { return !l.isIn(get) })
	scripted := script.isIn(get) && !torchrun.isIn(get)
	switch {
	case len(present) == 1 && !scripted:
		return present[0].read(get)
	case len(present) > 0:
		return nesting{get, ancestry()}.place(present, scripted)
	case scripted && get("LOCAL_RANK")+get("MASTER_ADDR") != "": // RANK alone is too common a name to make a job
		return script.read(get)
	case kubernetes.isIn(get): // any other launcher runs inside its pod
		return kubernetes.read(get)
	}
	return nil, nil
}

// nesting is what a process can see of the launchers whose variables it has.
type nesting struct {
	get       environment
	ancestors []process // the process and its ancestors
}

// place chooses among launchers, and a script if one has set torchrun's variables.
func (n nesting) place(present []*launcher, scripted bool) (*Place, error) {
	nearest := n.nearest(present)
	launched, err := n.agreedBy(nearest)
	if !scripted {
		return launched, err
	}
	if n.distance(script) > n.distance(nearest[0]) {
		return n.inheriting(launched), err
	}
	own, scriptErr := script.read(n.get)
	if scriptErr != nil {
		return nil, scriptErr
	}
	if n.distance(script) < n.distance(nearest[0]) {
		if err == nil && (own.Size == launched.Size || own.Size < 0) {
			return combine(own.Rank, own, launched), nil
		}
		return own, nil
	}
	if err != nil {
		return nil, err
	}

	// Both sets of variables first show in one process. Either the launcher passed
	// the script's on, or it started the script, which replaced itself with this program.
	inherited := n.passedOn(nearest[0])
	switch {
	case inherited && launched.Size > 1, own.Rank == launched.Rank && own.Size == launched.Size:
		return n.inheriting(launched), nil
	case own.Size <= 1 && n.get("LOCAL_RANK") == "": // these are defaults, such as a container's image has
		return launched, nil
	case launched.Size == 1 && !inherited: // a launcher of one process is only a wrapper
		return own, nil
	}
	return nil, n.unclear(script, nearest[0])
}

// distance is the number of generations through which a launcher's variables have come.
func (n nesting) distance(l *launcher) int {
	names := append([]string{l.rank, l.size}, l.job...)
	// Programs often choose MASTER_PORT themselves, and leave the rank as it came.
	return inheritanceDepth(n.ancestors, n.get, slices.DeleteFunc(names, func(name string) bool { return name == "MASTER_PORT" })...)
}

// nearest returns the launchers whose variables were set last. Several sets arrive together where a daemon,
// such as Slurm's, starts a rank with an environment that was sent to it. The daemon's name then decides.
func (n nesting) nearest(present []*launcher) []*launcher {
	least := n.distance(present[0])
	for _, l := range present[1:] {
		least = min(least, n.distance(l))
	}
	nearest := slices.DeleteFunc(slices.Clone(present), func(l *launcher) bool { return n.distance(l) > least })
	parent := max(least, 1)
	for _, l := range nearest {
		if parent < len(n.ancestors) && n.ancestors[parent].isNamed(l.daemons) {
			return []*launcher{l}
		}
	}
	return nearest
}

// agreedBy returns the first launcher's place, if the others give the same rank and size.
func (n nesting) agreedBy(launchers []*launcher) (*Place, error) {
	place, err := launchers[0].read(n.get)
	if err != nil {
		return nil, err
	}
	for _, other := range launchers[1:] {
		theirs, err := other.read(n.get)
		if err != nil {
			return nil, err
		}
		if theirs.Rank != place.Rank || theirs.Size != place.Size {
			return nil, n.unclear(launchers[0], other)
		}
	}
	return place, nil
}

// inheriting returns the place of a rank that has inherited a script's variables through its launcher. If they are of
// this job's size, they count as if they had been set after it, but for the rank. That is because a script that gives
// rank 0 the values that it has inherited leaves no trace, and rank 0 must name the job as the other ranks do.
func (n nesting) inheriting(launched *Place) *Place {
	own, err := script.read(n.get)
	if err != nil || launched == nil || own.Size != launched.Size {
		return launched
	}
	return combine(launched.Rank, own, launched)
}

// passedOn reports whether a script's variables came through a launcher, and were not set after it.
// A launcher appends its own variables to those that it passes on, so the order in the process that it started tells.
func (n nesting) passedOn(l *launcher) bool {
	distance := n.distance(l)
	if distance == 0 {
		return false
	}
	started := n.ancestors[distance-1]
	return !slices.ContainsFunc([]string{"RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "MASTER_ADDR="}, func(variable string) bool {
		return started.position(variable) > started.position(l.prefix)
	})
}

// combine returns the place of a rank whose script restates a launcher's job in torchrun's variables.
// What the launcher knows of the job still holds.
func combine(rank int, own, launched *Place) *Place {
	p := *launched
	p.Rank = rank
	if own.Host != "" {
		p.Launcher, p.Host = own.Launcher, own.Host
	}
	p.Job += own.Job
	p.JobAtHost += own.JobAtHost
	p.OneHost = launched.OneHost || own.OneHost
	p.Unique = launched.Unique || own.Unique
	return &p
}

func (n nesting) unclear(a, b *launcher) error {
	claim := func(l *launcher) string {
		return fmt.Sprintf("%s's %s=%s and %s=%s", l.name, l.rank, n.get(l.rank), l.size, n.get(l.size))
	}
	return fmt.Errorf("%w, which has both %s, and %s: unset the pair that does not apply, or set TUTTI_RANK and TUTTI_SIZE",
		ErrUnclear, claim(a), claim(b))
}
