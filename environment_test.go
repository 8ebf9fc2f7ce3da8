package tutti_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
)

func setAll(t *testing.T, assignments string) {
	for assignment := range strings.FieldsSeq(assignments) {
		name, value, _ := strings.Cut(assignment, "=")
		t.Setenv(name, value)
	}
}

func TestInitFromEnvSaysExactlyWhatIsMissing(t *testing.T) {
	const slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=localhost "
	for environment, words := range map[string]string{
		"SLURM_PROCID=0 SLURM_NTASKS=4":          "srun, mpirun or torchrun",
		"JOB_COMPLETION_INDEX=1":                 "set TUTTI_SIZE",
		slurm:                                    "set TUTTI_SECRET or TUTTI_SECRET_FILE",
		slurm + "TUTTI_INSECURE=on TUTTI_TLS=on": "needs a secret",
		slurm + "TUTTI_SIZE=3":                   "TUTTI_SIZE is 3, but Slurm has started 4",
		slurm + "TUTTI_SECRET_FILE=/dev/null":    "the file is empty",
		slurm + "TUTTI_RENDEZVOUS=etcd://127.0.0.1:1 TUTTI_SECRET=hunter2":                                                 "built without etcd",
		slurm + "TUTTI_RENDEZVOUS=etcd://root:hunter2@127.0.0.1:1":                                                         "no user or password",
		slurm + "TUTTI_RENDEZVOUS=file:///dev/null/job TUTTI_SECRET=hunter2":                                               "not a directory",
		slurm + "TUTTI_RENDEZVOUS=file://relative":                                                                         "absolute path",
		slurm + "TUTTI_TLS=on TUTTI_TRANSPORT=shm,rdma":                                                                    "RDMA would cross the network in clear",
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2":                                       "set TUTTI_RENDEZVOUS",
		slurm + "RANK=0 WORLD_SIZE=2 LOCAL_RANK=0":                                                                         "both torchrun's RANK=0 and WORLD_SIZE=2, and Slurm's SLURM_PROCID=1 and SLURM_STEP_NUM_TASKS=4",
		"TUTTI_RANK=1 TUTTI_SIZE=2 TUTTI_RENDEZVOUS=file:///dev/null/job TUTTI_SECRET=hunter2":                             "set TUTTI_JOB",
		"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun-a-2@1 TUTTI_RENDEZVOUS=file:///dev/null/job": "set TUTTI_JOB",
		"PMI_RANK=one PMI_SIZE=2 MPI_LOCALNRANKS=2":                                                                        `MPICH's PMI_RANK is "one"`,
		"RANK=2 WORLD_SIZE=2 MASTER_ADDR=localhost":                                                                        "from torchrun: rank 2 is not",
	} {
		t.Run("", func(t *testing.T) {
			setAll(t, environment)
			if _, err := tutti.InitFromEnv(within(t, time.Second)); err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("with %s, got %v, want %q", environment, err, words)
			}
		})
	}
}

// meet has three ranks make a communicator several times over.
func meet(ctx context.Context, opts ...tutti.Option) error {
	return errors.Join(inParallel(3, func(rank int) error {
		for range 5 {
			c, err := tutti.InitFromEnv(ctx, append([]tutti.Option{tutti.WithRank(rank), tutti.WithSize(3), tutti.WithInterfaces("lo")}, opts...)...)
			if err != nil {
				return err
			}
			if err := errors.Join(sum(ctx, c, 10), c.Close()); err != nil {
				return err
			}
		}
		return nil
	})...)
}

func TestOnLoopbackTheUserStandsInForTheSecret(t *testing.T) {
	must(t, meet(bounded(t), tutti.WithRendezvous(fmt.Sprint("localhost:", 1+os.Getpid()%65535))))
}

func TestJobsShareADirectoryWithEachOtherAndWithLeftovers(t *testing.T) {
	ctx, dir := bounded(t), t.TempDir()
	t.Setenv("TUTTI_JOB", "one name")
	there, secret := tutti.WithRendezvous("file://"+dir), filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(secret, []byte("from a file\n"), 0o600))

	first, giveUp := context.WithCancel(ctx)
	gaveUp := make(chan error)
	go func() {
		_, err := tutti.InitFromEnv(first, there, tutti.WithRank(0), tutti.WithSize(2), tutti.WithInterfaces("lo"))
		gaveUp <- err
	}()
	var entries []string
	for ; len(entries) == 0 && ctx.Err() == nil; time.Sleep(time.Millisecond) {
		entries, _ = filepath.Glob(dir + "/[^.]*-*")
	}
	entry, err := os.ReadFile(entries[0])
	must(t, err)
	_, err = tutti.InitFromEnv(ctx, there, tutti.WithRank(0), tutti.WithSize(2), tutti.WithInterfaces("lo"), tutti.WithSilenceLimit(time.Minute))
	expect(t, err, err, "another rank 0")
	giveUp()
	expect(t, <-gaveUp, context.Canceled)
	must(t, os.WriteFile(entries[0], entry, 0o600), os.WriteFile(entries[0]+"x", []byte("nonsense"), 0o600))

	must(t, inParallel(2, func(job int) error { return meet(ctx, there, tutti.WithSecretFile([]string{"", secret}[job])) })...)
	must(t, os.Chmod(dir+"/secret", 0o644))
	expect(t, meet(ctx, there), tutti.ErrInvalidUsage, "not this user's alone")
}

func TestJobsOfOneRankNeedNothingAndDoNotMeet(t *testing.T) {
	must(t, inParallel(8, func(int) error {
		c, err := tutti.InitFromEnv(bounded(t), tutti.WithRank(0), tutti.WithSize(1), tutti.WithInterfaces("lo"))
		if err != nil {
			return err
		}
		return c.Close()
	})...)
}
