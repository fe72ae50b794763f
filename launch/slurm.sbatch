#!/usr/bin/env bash
# Runs a command as one task a GPU, and requeues the job when it is pre-empted or out of time.
#
#   sbatch --nodes=4 launch/slurm.sbatch sharded-optim train --output /shared/runs/first
#
# On SIGTERM the command must save and exit with status 143, and it must resume when run again.
# If a task fails with any other status, the job ends.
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

# Runs one task, and ends all of them if it crashes: they would wait for it until NCCL's timeout.
# srun's --kill-on-bad-exit takes status 143 for a crash too, and would cut the others' save short.
# Its --wait would do that to a last save by rank 0.
# shellcheck disable=SC2317,SC2329  # srun calls it.
task() {
  (
    trap - INT QUIT # A background command would ignore them.
    exec "$@"
  ) <&0 &
  local child=$! signal status
  # Slurm may signal this shell alone.
  for signal in TERM INT HUP USR1 USR2; do
    # shellcheck disable=SC2064
    trap "kill -$signal $child 2>/dev/null" "$signal"
  done
  while kill -0 "$child" 2>/dev/null; do
    wait "$child" # A signal cuts it short.
  done
  wait "$child"
  status=$?
  if ((status != 0 && status != 143)); then
    echo "task $SLURM_PROCID on $HOSTNAME failed with status $status: ending the others" >&2
    # After a SIGTERM they would exit with 143, and the job would be requeued.
    scancel --signal=KILL "$SLURM_JOB_ID.$SLURM_STEP_ID"
  fi
  return "$status"
}

# Slurm signals the tasks itself, and this shell has to outlast their save. It passes nothing on:
# srun answers a SIGTERM by killing its tasks.
trap : TERM

status=0
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 \
  bash -c "$(declare -f task); task \"\$@\"" task "$@" || status=$?

# scancel sends SIGTERM too, but a job that was cancelled, or that Slurm requeued, is not RUNNING.
if ((status == 143)) && [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]]; then
  echo "requeueing job $SLURM_JOB_ID"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
