package launcher

import "testing"

func TestTheFirstNodeOfAList(t *testing.T) {
	for list, want := range map[string]string{"a": "a", "a,b": "a", "n[007-009,12],m": "n007", "r[1,3]-n[02-04].ib,x[1-2]": "r1-n02.ib", "": ""} {
		if got := firstNode(list); got != want {
			t.Errorf("%q gives %q, want %q", list, got, want)
		}
	}
}

func TestTheInnermostLauncherCounts(t *testing.T) {
	environment := map[string]string{"JOB_COMPLETION_INDEX": "9"}
	for _, c := range []struct {
		adds map[string]string
		want Place
	}{
		{nil, Place{Launcher: "Kubernetes", Rank: 9, Size: -1}},
		{
			map[string]string{"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[1-2]", "PMI_RANK": "1"},
			Place{Launcher: "Slurm", Rank: 1, Size: 2, Host: "n1"},
		},
		{
			map[string]string{"RANK": " 5 ", "LOCAL_RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "[::1]"},
			Place{Launcher: "torchrun", Rank: 5, Size: 8, Host: "::1", OneHost: true},
		},
	} {
		for name, value := range c.adds {
			environment[name] = value
		}
		got, err := Find(func(name string) string { return environment[name] })
		if got.Job, got.Attempt = "", ""; err != nil || *got != c.want {
			t.Errorf("got %+v and %v, want %+v", got, err, c.want)
		}
	}
}
