package launcher

import (
	"fmt"
	"strings"
	"testing"
)

func TestTheFirstNodeOfAList(t *testing.T) {
	for list, want := range map[string]string{"a": "a", "a,b": "a", "n[007-009,12],m": "n007", "r[1,3]-n[02-04].ib,x[1-2]": "r1-n02.ib", "": ""} {
		if got := firstNode(list); got != want {
			t.Errorf("%q gives %q, want %q", list, got, want)
		}
	}
}

// chain returns an ancestry. Each text is a process's name and its variables, and the first is the process itself.
func chain(texts ...string) (line []process) {
	for _, text := range texts {
		words := strings.Fields(text)
		line = append(line, process{name: words[0], variables: words[1:]})
	}
	return line
}

func placeIn(line []process) (*Place, error) {
	return find(line[0].getenv, func() []process { return line })
}

const (
	step     = " SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-2] SLURM_PROCID=1"
	loneStep = " SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=n1 SLURM_PROCID=0"
	mpi      = " OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3"
	agent    = " RANK=5 LOCAL_RANK=5 WORLD_SIZE=8 MASTER_ADDR=[2001:DB8::1] TORCHELASTIC_RUN_ID=none"
	alone    = " RANK=0 LOCAL_RANK=0 WORLD_SIZE=1"
	pair     = " RANK=1 WORLD_SIZE=2 MASTER_ADDR=Master"
	first    = " RANK=0 WORLD_SIZE=2 MASTER_ADDR=Master"
)

func TestTheLauncherThatStartedTheProcessCounts(t *testing.T) {
	for name, c := range map[string]struct {
		line []process
		want string
	}{
		"a pod":                        {chain("p JOB_COMPLETION_INDEX=9 RANK=1"), "Kubernetes 9 of -1 at "},
		"srun in a pod":                {chain("p JOB_COMPLETION_INDEX=9 PMI_RANK=1" + step), "Slurm 1 of 2 at n1"},
		"torchrun under srun":          {chain("p"+step+agent, "python"+step, "slurmstepd"), "torchrun 5 of 8 at 2001:db8::1"},
		"srun under torchrun":          {chain("p"+agent+step, "slurmstepd"), "Slurm 1 of 2 at n1"},
		"mpirun's daemon under srun":   {chain("p"+step+mpi, "orted"+step, "slurmstepd"), "Open MPI 2 of 3 at "},
		"srun under mpirun":            {chain("p"+mpi+step, "sh"+mpi+step, "slurmstepd"), "Slurm 1 of 2 at n1"},
		"a parent that hides its own":  {chain("p"+step+agent, "worker", "python"+step+agent, "python"+step), "torchrun 5 of 8 at 2001:db8::1"},
		"no daemon in sight":           {chain("p" + mpi + step), "both Open MPI's OMPI_COMM_WORLD_RANK=2 and OMPI_COMM_WORLD_SIZE=3, and Slurm's"},
		"a script under srun":          {chain("p"+pair+loneStep, "sh"+loneStep, "slurmstepd"), "torchrun 1 of 2 at master"},
		"one that it has replaced":     {chain("p"+loneStep+pair, "slurmstepd"), "torchrun 1 of 2 at master"},
		"a script's jobs of one":       {chain("p"+alone+step, "sh"+step, "slurmstepd"), "torchrun 0 of 1 at "},
		"inherited by mpirun":          {chain("p"+alone+mpi, "mpirun"+alone), "Open MPI 2 of 3 at "},
		"nonsense inherited by mpirun": {chain("p RANK=high WORLD_SIZE=big"+mpi, "mpirun RANK=high WORLD_SIZE=big"), "Open MPI 2 of 3 at "},
		"inherited by srun":            {chain("p"+alone+step, "slurmstepd"), "Slurm 1 of 2 at n1"},
		"inherited, of srun's size":    {chain("p"+first+step, "slurmstepd"), "torchrun 1 of 2 at master"},
		"inherited by a lone srun":     {chain("p"+pair+loneStep, "slurmstepd"), "both torchrun's RANK=1 and WORLD_SIZE=2, and Slurm's"},
		"inherited, or set afterwards": {chain("p"+step+alone, "slurmstepd"), "both torchrun's RANK=0 and WORLD_SIZE=1, and Slurm's"},
		"an image's defaults":          {chain("p" + step + " RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost"), "Slurm 1 of 2 at n1"},
	} {
		place, err := placeIn(c.line)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%s %d of %d at %s", place.Launcher, place.Rank, place.Size, place.Host)
		}
		if got != c.want && (err == nil || !strings.Contains(got, c.want)) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestRanksNameTheirJobAlikeThoughRankZeroHasInheritedItsValues(t *testing.T) {
	zeroth := strings.Replace(step, "PROCID=1", "PROCID=0", 1)
	zero, err := placeIn(chain("p"+first+zeroth, "sh"+first+zeroth, "slurmstepd"))
	one, bad := placeIn(chain("p"+pair+step, "sh"+first+step, "slurmstepd"))
	if err != nil || bad != nil {
		t.Fatal(err, bad)
	}
	zero.Rank++
	if *zero != *one {
		t.Errorf("got %+v and %+v", zero, one)
	}
}
