#!/usr/bin/env bash
# Runs a command as this node's ranks of a job on several. Start it on every node.
#
#   NODES=2:4 RDZV_ENDPOINT=node0:29400 launch/torchrun-elastic.sh \
#     sharded-optim train --batch-size 64 --output /shared/runs/first
#
# NODES          their number, or FEWEST:MOST for a job that goes on as they come and go
# RDZV_ENDPOINT  HOST:PORT where they meet. That node must stay for the whole job
# RDZV_ID        a name for the job (sharded-optim)
# RDZV_CONF      more settings for torchrun's --rdzv-conf, such as last_call_timeout=5
# NPROC          ranks on this node; by default one a GPU, or with no GPU one a core.
#                "gpu" fails without one
# MAX_RESTARTS   how often the ranks are restarted after a failure (3)
# NODE_ADDR      where the others reach this node, if not under its host name
# NODE_INDEX     0 on HOST and another number elsewhere, if HOST may not know itself by that name
set -euo pipefail
: "${1:?give the command to run, such as: sharded-optim train}"

flags=(
  --nnodes="${NODES:?set it to the number of nodes, or to FEWEST:MOST}"
  --nproc-per-node="${NPROC:-auto}"
  --max-restarts="${MAX_RESTARTS:-3}"
  --rdzv-backend=c10d
  --rdzv-endpoint="${RDZV_ENDPOINT:?set it to HOST:PORT of the first node}"
  --rdzv-id="${RDZV_ID:-sharded-optim}"
)
if [[ -n ${NODE_ADDR:-} ]]; then
  flags+=(--local-addr="$NODE_ADDR")
fi
settings=${RDZV_CONF:-}
if [[ -n ${NODE_INDEX:-} ]]; then
  settings+="${settings:+,}is_host=$((NODE_INDEX == 0))"
fi

exec torchrun "${flags[@]}" --rdzv-conf="$settings" --no-python -- "$@"
