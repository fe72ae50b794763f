#!/usr/bin/env bash
# Runs a command as the ranks of one node.
#
#   launch/torchrun.sh sharded-optim train --output runs/first
#
# NPROC         ranks; by default one a GPU, or with no GPU one a core. "gpu" fails without one
# MAX_RESTARTS  how often the ranks are restarted after a failure (0)
set -euo pipefail
: "${1:?give the command to run, such as: sharded-optim train}"

# Port 0 is any free one, so jobs can share a node. Without the "--", torchrun would take flags
# such as --master for abbreviations of its own.
exec torchrun \
  --nproc-per-node="${NPROC:-auto}" \
  --max-restarts="${MAX_RESTARTS:-0}" \
  --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
  --no-python -- "$@"
