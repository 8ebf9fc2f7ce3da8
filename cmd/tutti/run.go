package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tutti-ccl/tutti/internal/spawn"
	"github.com/tutti-ccl/tutti/internal/topo"
)

func runCommand() *cobra.Command {
	job := spawn.Job{Tagged: true, Stdout: os.Stdout, Stderr: os.Stderr}
	cmd := &cobra.Command{
		Use:   "run -n N -- COMMAND [ARGUMENT...]",
		Short: "Run a program as N ranks on this machine",
		Long: `Run a program as N ranks on this machine, which reach each other on loopback only.

Each line of output begins with its rank, and signals are passed on. When a rank
fails, the rest are stopped and its exit code becomes this command's. No rank
outlives this command, even if it is killed.

A PyTorch script runs as it does under torchrun. Ranks get RANK, LOCAL_RANK,
WORLD_SIZE and the rest of torchrun's variables, and this command serves PyTorch's
store at MASTER_ADDR and MASTER_PORT. Unless they are set, PYTHONUNBUFFERED is 1,
and so is OMP_NUM_THREADS if there are several ranks.

With --elastic a failure leaves the other ranks running, and the exit code is that
of the last to end. With --respawn as well, a failed rank is replaced by a process
that joins through package elastic. It has that rank's LOCAL_RANK, and no RANK.
One that comes too late is told that the job is over.`,
		RunE: func(_ *cobra.Command, args []string) error {
			job.Command = args
			if len(args) == 0 {
				return errors.New("run needs a command, as in: tutti run -n 4 -- ./program")
			}
			if err := checkRanks(job.Ranks); err != nil {
				return err
			}
			if job.Respawn && !job.Elastic {
				return errors.New("--respawn needs --elastic")
			}
			return job.Run()
		},
	}
	cmd.Flags().SetInterspersed(false)
	cmd.Flags().IntVarP(&job.Ranks, "ranks", "n", 0, "number of ranks")
	cmd.Flags().BoolVar(&job.Elastic, "elastic", false, "leave the other ranks running when one fails")
	cmd.Flags().BoolVar(&job.Respawn, "respawn", false, "replace a rank that fails")
	return cmd
}

func checkRanks(n int) error {
	if n < 1 || n > topo.MaxRanks {
		return fmt.Errorf("give -n a number of ranks from 1 to %d", topo.MaxRanks)
	}
	return nil
}
