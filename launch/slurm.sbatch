#!/usr/bin/env bash
# Runs a command as one task a GPU, and requeues the job when it is pre-empted or out of time.
#
#   sbatch --nodes=4 launch/slurm.sbatch sharded-optim train --output /shared/runs/first
#
# On SIGTERM the command must save and exit with status 143, and it must resume when run again.
# sbatch's own flags override these:
#SBATCH --job-name=sharded-optim
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?give the command to run, such as: sharded-optim train --output FOLDER}"

# Slurm signals the tasks itself, and this shell has to outlast their save. It passes nothing on:
# srun answers a SIGTERM by killing its tasks.
trap : TERM

status=0
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 "$@" || status=$?

# scancel sends SIGTERM too, but a job that was cancelled, or that Slurm requeued, is not RUNNING.
if ((status == 143)) && [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]]; then
  echo "requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
