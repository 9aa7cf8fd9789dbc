#!/bin/bash
# One supervising node on each host, so that the job outlives ranks and whole hosts.
#
#     sbatch examples/slurm.sbatch train.py --epochs 3
#     RANKS_PER_HOST=8 sbatch --nodes 5 --gpus-per-node 8 examples/slurm.sbatch train.py
#
# `actorcomm` must be on the PATH of every host. docs/launchers.md explains the rest.

#SBATCH --job-name=actorcomm
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --ntasks-per-node=1
## Three hosts are the fewest that keep a quorum whichever one fails.
#SBATCH --nodes=3
## Keep the allocation when a host fails.
#SBATCH --no-kill
## Before the time is up, have the ranks finish their step, save and leave.
#SBATCH --signal=TERM@180

set -euo pipefail

ranks=${RANKS_PER_HOST:-4}
port=${PORT:-29500}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/:$port/" | paste -sd,)

# srun hands the secret to all hosts with the environment. This one is for this job alone, unless
# you have set your own, which also lets you run `actorcomm status` and add hosts.
ACTORCOMM_SECRET=${ACTORCOMM_SECRET:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export ACTORCOMM_SECRET

# The first three options keep srun from ending the others when one host's task has gone.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none --label \
    actorcomm run -n "$ranks" --listen "0.0.0.0:$port" --join "$hosts" \
    --start-ranks $((ranks * SLURM_JOB_NUM_NODES)) --shutdown 100 "$@"
