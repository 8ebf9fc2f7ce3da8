#!/bin/bash
# sbatch deploy/job.sbatch PROGRAM [ARGUMENT...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=01:00:00
set -euo pipefail

# srun hands the environment to every task, and the ranks look for rank 0 on the step's first node.
TUTTI_SECRET=${TUTTI_SECRET:-$(head -c 24 /dev/urandom | base64)}
export TUTTI_SECRET TUTTI_TRACE_DIR=$PWD/traces-$SLURM_JOB_ID

# A program that repairs its group should use --no-kill --kill-on-bad-exit=0 instead.
srun --kill-on-bad-exit=1 "$@"
