#!/usr/bin/env bash
# Runs a command as the ranks of an MPI job, under MPICH or Open MPI. It needs the "mpi" extra.
#
#   RANKS=16 HOSTFILE=hosts launch/mpirun.sh sharded-optim train --output /shared/runs/first
#
# RANKS     over all nodes, one a GPU
# HOSTFILE  the nodes and their slots, in your MPI's format; by default this node alone
set -euo pipefail
: "${1:?give the command to run, such as: sharded-optim train}"

# Open MPI would pin each rank to one core, and the CPU kernels use several.
flags=(-n "${RANKS:?set it to the number of ranks over all nodes}" -bind-to none)
if [[ -n ${HOSTFILE:-} ]]; then
  flags+=(-hostfile "$HOSTFILE")
fi

# MPICH gives this shell's environment to every rank. Open MPI gives other nodes only what is named,
# and refuses -x beside a list of the user's own.
version=$(mpiexec --version 2>&1 || true)
if [[ $version =~ Open\ MPI|OpenRTE && -z ${OMPI_MCA_mca_base_env_list:-} ]]; then
  for name in $(compgen -e); do
    case $name in
      # These describe this node or this login, or are the launchers' own.
      _ | SHLVL | PWD | OLDPWD | HOST | HOSTNAME | DISPLAY | TMPDIR | SSH_* | XDG_RUNTIME_DIR) ;;
      OMPI_* | PMIX_* | PRTE_* | SLURM* | PBS_*) ;;
      # Slurm picks each node's GPUs itself.
      *_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL) [[ -n ${SLURM_JOB_ID:-} ]] || flags+=(-x "$name") ;;
      *) flags+=(-x "$name") ;;
    esac
  done
fi

# Other nodes may start it without this shell's PATH.
program=$(command -v "$1") || {
  echo "$0: there is no command $1" >&2
  exit 127
}
exec mpiexec "${flags[@]}" "$program" "${@:2}"
